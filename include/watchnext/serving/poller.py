"""Keeps the server's copy of what is live in step with the registry. Requests only ever read that copy."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Any

from watchnext.erased_users import NO_ERASED_USERS
from watchnext.errors import WatchnextError, describe_outage
from watchnext.records import INCUMBENT
from watchnext.registry import assignments, experiments, lists
from watchnext.registry.database import Transaction
from watchnext.registry.tables import MAIN_ARM
from watchnext.serving.instant import InstantRanker
from watchnext.serving.stored import AssignmentIndex, StoredLists
from watchnext.workspace import Workspace

_MODEL_TIMEOUT_SECONDS = 10  # new lists wait this long for their model, and then go out without it
_FIRST_MODEL_TIMEOUT_SECONDS = 120
_MODEL_RETRY_SECONDS = 60
_LAST_WRITE_SECONDS = 5

logger = logging.getLogger(__name__)


class LiveSet:
    """One set of lists, and the model behind it once that has loaded."""

    def __init__(self, workspace: Workspace, served: Any, stored: StoredLists) -> None:
        self.served, self.lists = served, stored
        self.instant: InstantRanker | None = None
        self.day: date = served.day
        self.version: int = served.version
        self._workspace, self._retry_at = workspace, 0.0
        self.has_model: bool = served.card["ranker"] != INCUMBENT
        self._loader: threading.Thread | None = None

    def load_model(self, timeout_seconds: float) -> None:
        idle = self._loader is None or not self._loader.is_alive()
        if self.has_model and self.instant is None and idle and time.monotonic() >= self._retry_at:
            self._loader = threading.Thread(target=self._load_model, daemon=True)
            self._loader.start()
            self._loader.join(timeout_seconds)

    def _load_model(self) -> None:
        try:
            self.instant = InstantRanker.load(self._workspace, self.served)
        except Exception as error:
            _log_failure(f"Version {self.version} serves stored lists only, since its model did not load.", error)
            self._retry_at = time.monotonic() + _MODEL_RETRY_SECONDS


@dataclass(frozen=True)
class Experiment:
    name: str
    split: str
    enrolled_change: int | None
    assignment_index: AssignmentIndex


@dataclass(frozen=True)
class ServingState:
    """Replaced whole, so that a request sees one state of the registry or the next, and never a mix."""

    sets: dict[str, LiveSet] = field(default_factory=dict)  # by arm; empty until the first publish
    experiment: Experiment | None = None


class RegistryPoller:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.state = workspace, ServingState()
        self.blocked: frozenset[str] = frozenset()
        self.forgotten = NO_ERASED_USERS
        self.registry_seen_at = 0.0
        self.exposures: deque[tuple[str, date, str]] = deque()  # not written yet; each user comes once at most
        self._takedowns_change = -1
        self._state_change: int | None = None

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Each task has a thread, so that a takedown never waits behind a load, nor a load behind a write."""
        self.refresh_state(_FIRST_MODEL_TIMEOUT_SECONDS)
        self.refresh_takedowns()
        stop, tasks = threading.Event(), (self.refresh_takedowns, self.refresh_state, self.write_exposures)
        threads = [threading.Thread(target=self._repeat, args=(task, stop), daemon=True) for task in tasks]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            threads[-1].join(_LAST_WRITE_SECONDS)

    def refresh_takedowns(self) -> None:
        if (change := self.workspace.registry.change()) != self._takedowns_change:
            with self.workspace.registry.read() as db:
                self.blocked, self.forgotten = frozenset(lists.list_hidden_videos(db)), lists.get_erased_users(db)
        self._takedowns_change, self.registry_seen_at = change, time.time()

    def refresh_state(self, timeout_seconds: float = _MODEL_TIMEOUT_SECONDS) -> None:
        """Reads only once `refresh_takedowns` has seen a change, since every poll delays a request slightly."""
        state, change = self.state, self._state_change
        if change != self._takedowns_change:
            with self.workspace.registry.read() as db:
                state, change = self._read_state(db), db.change
        for arm, live_set in state.sets.items():
            is_new = live_set is not self.state.sets.get(arm)
            live_set.load_model(timeout_seconds if is_new else 0)
            if is_new:
                logger.info("Serving version %s with lists of %s as arm %s.", live_set.version, live_set.day, arm)
        self.state, self._state_change = state, change

    def expose(self, experiment: Experiment, member: int, user_id: str) -> None:
        if not experiment.assignment_index.exposed[member]:
            experiment.assignment_index.exposed[member] = True
            self.exposures.append((experiment.split, self.state.sets[MAIN_ARM].day, user_id))

    def write_exposures(self) -> None:
        waiting, users = self.exposures.copy(), defaultdict(list)
        for split, day, user_id in waiting:
            users[split, day].append(user_id)
        for (split, day), user_ids in users.items():
            with self.workspace.registry.write() as db:
                assignments.expose(db, split, day + timedelta(days=1), user_ids)
        for _ in waiting:
            self.exposures.popleft()

    def _read_state(self, db: Transaction) -> ServingState:
        loaded_sets = {live_set.served.id: live_set for live_set in self.state.sets.values()}
        sets = {
            arm: self._load_set(db, served, loaded_sets.get(served.id))
            for arm, served in experiments.get_live_sets(db).items()
        }
        if (phase := experiments.get_running_phase(db)) is None:
            return ServingState(sets)
        experiment, enrolled = self.state.experiment, assignments.get_enrolled_change(db)
        if experiment is None or (experiment.split, experiment.enrolled_change) != (phase.split, enrolled):
            experiment = Experiment(phase.experiment, phase.split, enrolled, AssignmentIndex.load(db, phase.split))
        return ServingState(sets, experiment)

    def _load_set(self, db: Transaction, served: Any, loaded: LiveSet | None) -> LiveSet:
        if loaded and loaded.served.revision == served.revision:
            return loaded
        live_set = LiveSet(self.workspace, served, StoredLists.load(db, served.id))
        live_set.instant = loaded.instant if loaded else None  # a refresh changes lists, and keeps the model
        return live_set

    def _repeat(self, task: Callable[[], None], stop: threading.Event) -> None:
        failing = stopping = False
        while not stopping:
            stopping = stop.wait(self.workspace.settings.serving.poll_seconds)
            try:
                task()
            except Exception as error:
                if not failing:
                    _log_failure(f"Cannot {task.__name__.replace('_', ' ')}; requests are answered from memory.", error)
                failing = True
            else:
                if failing:
                    logger.warning("Can %s again.", task.__name__.replace("_", " "))
                failing = False


def _log_failure(message: str, error: Exception) -> None:
    cause = str(error) if isinstance(error, WatchnextError) else describe_outage(error)
    logger.warning("%s %s", message, cause or "", exc_info=None if cause else error)
