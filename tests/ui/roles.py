"""Creates users with per-DAG permissions under Airflow's FAB auth manager. Run it in Airflow's environment."""

import json
import os
import secrets
from pathlib import Path

AUTH_MANAGER = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
_COMMON_PERMISSIONS = [("can_read", name) for name in ("Website", "DAG Runs", "Task Instances", "XComs")]
# `viewer` may read the default feed, and `kids_operator` may read and change the feed `kids`.
PERMISSIONS = {
    "outsider": [],
    "viewer": [("can_read", "DAG:watchnext_daily"), ("can_read", "DAG:watchnext_promote")],
    "kids_operator": [
        ("can_create", "DAG Runs"),
        *(
            (action, f"DAG:watchnext_{kind}_kids")
            for action in ("can_read", "can_edit")
            for kind in ("daily", "promote")
        ),
    ],
}


def create_users(password_path):
    """Adds each new user's password to the file, which already holds that of `admin`."""
    from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

    passwords = json.loads(password_path.read_text()) | {name: secrets.token_urlsafe(12) for name in PERMISSIONS}
    with get_application_builder() as builder:
        manager = builder.sm
        manager.sync_roles()
        roles = {"admin": manager.find_role("Admin")}
        for name, permissions in PERMISSIONS.items():
            roles[name] = manager.add_role(f"{name}_role")
            for action, resource in _COMMON_PERMISSIONS + permissions:
                manager.add_permission_to_role(roles[name], manager.create_permission(action, resource))
        for name, role in roles.items():
            manager.add_user(name, name, name, f"{name}@example.com", role, passwords[name])
    password_path.write_text(json.dumps(passwords))


if __name__ == "__main__":
    create_users(Path(os.environ["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"]))
