// Inside Airflow these pages sit in a frame, from which they follow its theme and use its router.
const airflow = window.frameElement ? window.parent : null;

if (airflow) {
  const outer = airflow.document.documentElement;
  const follow = () => {
    document.documentElement.style.colorScheme = outer.classList.contains("dark") ? "dark" : "light";
  };
  const observer = new MutationObserver(follow);
  observer.observe(outer, { attributeFilter: ["class"] });
  addEventListener("pagehide", () => observer.disconnect());
  follow();

  addEventListener("click", (event) => {
    const link = event.target.closest("a[data-airflow]");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    airflow.history.pushState(null, "", link.href);
    airflow.dispatchEvent(new PopStateEvent("popstate"));
  });
}

const POLL_MILLISECONDS = 1500;
const STALE_FORM = "The feed has changed since this form was opened, so nothing was done. Reload the page.";
const HEADINGS = { running: "In progress.", good: "Done.", rejected: "Finished, with a warning.", bad: "Failed." };
const TONE_OF_VERDICT = { published: "good", archived: "good", rejected: "rejected" };

addEventListener("submit", (event) => {
  const form = event.target;
  form.querySelector("button").disabled = true;
  if (!form.dataset.api) return;
  event.preventDefault();
  submitForm(form);
});

// A form restored by Back keeps its old state token, so it is refused when submitted.
addEventListener("pageshow", () => document.querySelectorAll("button").forEach((button) => (button.disabled = false)));

async function request(url, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(url, options);
  if (response.ok) return response;
  if (response.status === 401) throw new Error("Your session has ended. Log in again.");
  if (response.status === 403) throw new Error("Airflow does not let you do this.");
  const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
  throw new Error(`Airflow answered: ${typeof detail === "string" ? detail : JSON.stringify(detail)}`);
}

const requestJson = async (url, body) => (await request(url, body)).json();
const sleep = () => new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
const isActive = (run) => run.state === "queued" || run.state === "running";

// Each date becomes a <time> element, which the stylesheet keeps on one line.
function createMessageNodes(message) {
  const createTime = (textContent) => Object.assign(document.createElement("time"), { textContent });
  return (message ?? "").split(/\b(\d{4}-\d\d-\d\d)\b/).map((part, index) => (index % 2 ? createTime(part) : part));
}

function showResult(form, tone, message, heading = HEADINGS[tone]) {
  const result = form.querySelector("[role=status]");
  result.hidden = false;
  result.className = `result ${tone}`;
  result.querySelector("b").textContent = heading;
  result.querySelector("span").replaceChildren(...createMessageNodes(message));
  result.querySelector("[data-overview]").hidden = tone === "running";
}

function showLink(form, selector, href) {
  Object.assign(form.querySelector(selector), { href, hidden: false });
}

// The promote DAG repeats this check under the feed's lock.
async function requireCurrentForm(form) {
  const page = new DOMParser().parseFromString(await (await request(location.href)).text(), "text/html");
  if (page.querySelector("form")?.dataset.conf !== form.dataset.conf) throw new Error(STALE_FORM);
}

// A run queued on a paused DAG would change the lists whenever someone next turned the DAG on.
async function requireUnpaused(api) {
  const dag = await requestJson(api);
  if (dag.is_paused) throw new Error(`The DAG ${dag.dag_id} is paused. Turn it on, then trigger it again.`);
}

async function submitForm(form) {
  const { api, dailyApi } = form.dataset;
  const conf = { ...JSON.parse(form.dataset.conf), ...Object.fromEntries(new FormData(form)) };
  let runId;
  try {
    await requireCurrentForm(form);
    await requireUnpaused(api);
    if (conf.action === "accept") await requireUnpaused(dailyApi);
    runId = (await requestJson(`${api}/dagRuns`, { logical_date: null, conf })).dag_run_id;
    if (api === dailyApi) return await followDailyRun(form, runId, "");
    const { tone, message } = await followAction(form, runId);
    if (tone === "good" && conf.action === "accept") return await followDailyRun(form, `accepted__${runId}`, `${message} `);
    showResult(form, tone, message);
  } catch (error) {
    if (runId) showResult(form, "rejected", error.message, "The run has started, but cannot be followed from here.");
    else showResult(form, "bad", error.message, "Not started.");
    form.querySelector("button").disabled = Boolean(runId);
  }
}

async function followAction(form, runId) {
  const runPath = `dagRuns/${encodeURIComponent(runId)}`;
  showLink(form, "[data-run]", `${form.dataset.dag}/runs/${encodeURIComponent(runId)}`);
  let run;
  while (isActive((run = await requestJson(`${form.dataset.api}/${runPath}`)))) {
    showResult(form, "running", `The run is ${run.state}…`);
    await sleep();
  }
  // A killed task leaves no message, and a role may lack the right to read XComs.
  const taskUrl = `${form.dataset.api}/${runPath}/taskInstances/apply`;
  const messageUrl = `${taskUrl}/xcomEntries/message`;
  const { value } = await requestJson(messageUrl).catch(() => ({ value: "The DAG run's log has the details." }));
  if (run.state === "success") return { tone: "good", message: value };
  const task = await requestJson(taskUrl).catch(() => run);
  if (task.state !== "success") return { tone: "bad", message: value };
  return { tone: "rejected", message: `${value} A later task of the DAG run failed.` };
}

async function followDailyRun(form, runId, prefix) {
  const { dailyApi, dailyDag, progress } = form.dataset;
  const encodedId = encodeURIComponent(runId);
  showLink(form, "[data-run]", `${dailyDag}/runs/${encodedId}`);
  for (;;) {
    const run = await requestJson(`${dailyApi}/dagRuns/${encodedId}`);
    const attempt = await requestJson(`${progress}?run_id=${encodedId}`);
    if (attempt.url) showLink(form, "[data-report]", attempt.url);
    if (!isActive(run)) {
      const hasResult = !["queued", "waiting", "running"].includes(attempt.state);
      const message = hasResult ? attempt.message : "The DAG run ended without a verdict.";
      return showResult(form, (run.state === "success" && TONE_OF_VERDICT[attempt.state]) || "bad", prefix + message);
    }
    showResult(form, "running", prefix + attempt.message);
    await sleep();
  }
}
