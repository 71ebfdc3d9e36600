"""Registers the `watchnext://` asset scheme with Airflow, so that OpenLineage events include a feed's assets."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "watchnext",
        "name": "watchnext",
        "description": "The daily what-to-watch-next pipeline",
        "asset-uris": [
            {
                "schemes": ["watchnext"],
                "handler": "watchnext.orchestration.assets.sanitize_uri",
                "to_openlineage_converter": "watchnext.orchestration.assets.convert_to_openlineage",
            }
        ],
    }
