"""The deployment's Celery app: `celery -A workers.app worker`, or `forebay worker --app workers.app`."""

import os
import sys
from pathlib import Path

from forebay import create_app
from forebay.errors import ConfigurationError

os.environ.setdefault("FOREBAY_CONFIG", str(Path(__file__).with_name("forebay.toml")))

try:
    app = create_app("workers")
except ConfigurationError as error:
    # Celery's command would wrap the message in a traceback.
    print(error, file=sys.stderr)
    sys.exit(error.exit_code)

app.conf.include = ["tasks.reviews"]
