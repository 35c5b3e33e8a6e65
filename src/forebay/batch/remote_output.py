"""An output at a URL. A run works on files in the user's data folder, and keeps a copy of its journal in the store.

So a run that is killed loses nothing, and one whose machine is lost goes on elsewhere from its last copy.
"""

import hashlib
import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from forebay.batch.output import Output
from forebay.batch.stored_journal import StoredJournal, TakenOver
from forebay.errors import InputError
from forebay.files.atomic import atomic_write, writing_errors
from forebay.files.remote import download, filesystem_of, is_on_the_web, is_url, local_path, shown, store_errors
from forebay.files.work_folders import held, make_folder, remove_unused
from forebay.settings.loading import default_data_folder

logger = logging.getLogger(__name__)

COPY_SECONDS = 20


def output_at(location: str) -> Output:
    return RemoteOutput(location) if is_url(location) else Output(local_path(location))


class RemoteOutput(Output):
    def __init__(self, url: str) -> None:
        parent, _, name = url.rpartition("/")
        if is_on_the_web(url) or name in ("", ".", "..") or parent.endswith(":/"):
            raise InputError(
                f"Cannot write {shown(url)}: it has to be a file in a store, such as s3://BUCKET/out.parquet"
            )
        digest = hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest()[:24]
        self._folder = default_data_folder() / "outputs" / digest
        super().__init__(self._folder / name)
        self.name, self._url, self._parent = shown(url), url, parent
        self._filesystem, self._stored_at = filesystem_of(url)
        self._generation = self._folder / ".generation"
        """Names the copy in the store that the local journal is at least as new as."""
        self._is_taken_over = False
        self._earlier = self.journal_path.with_name(f"{self.journal_path.name}.earlier")

    def reworded(self, text: str) -> str:
        return text.replace(str(self._folder), shown(self._parent))

    @contextmanager
    def opened(self) -> Iterator[None]:
        make_folder(self._folder)
        with held(self._folder) as is_ours:
            if not is_ours:
                raise InputError(f"Another run is writing {self.name}. Wait for it, or stop it first.")
            remove_unused(self._folder.parent)
            with store_errors("read", self._url):
                self._journal = StoredJournal(self._filesystem, f"{self._stored_at}.journal")
                self._fetch()
            with closing(self._journal):
                self.check()
                yield

    @contextmanager
    def backed_up(self) -> Iterator[None]:
        with store_errors("write", self._url):
            self._put(self._earlier)
            self._copy_journal()
        is_over = threading.Event()
        thread = threading.Thread(target=self._keep_copying, args=[is_over], name="forebay-journal", daemon=True)
        with ExitStack() as stack:
            thread.start()
            stack.push(self._at_the_end)
            stack.callback(thread.join)
            stack.callback(is_over.set)
            yield

    def _fetch(self) -> None:
        """Make the local files those of the store. What was deleted there, to start afresh, goes here too."""
        if self.journal_path != self.path:
            self._get(self.path)
            self._get(self._digests)
        generation = self._journal.generation
        with suppress(FileNotFoundError):
            if generation == self._generation.read_text() and self.journal_path.exists():
                return
        self._get(self._earlier)
        if generation:
            with atomic_write(self.journal_path) as file:
                self._journal.fetch(file)
        elif self.journal_path == self.path:
            self._get(self.path)
        else:
            self.journal_path.unlink(missing_ok=True)

    def _keep_copying(self, is_over: threading.Event) -> None:
        has_warned = False
        while not is_over.wait(COPY_SECONDS):
            try:
                with store_errors("write", self._url):
                    self._copy_journal()
                has_warned = False
            except InputError as error:
                if not has_warned:
                    logger.warning("%s. The run goes on, with its journal on this machine.", error)
                has_warned = True

    def _copy_journal(self) -> None:
        try:
            self._journal.store(self.journal_path)
        except TakenOver:
            self._is_taken_over = True
            cause = "a run on another machine has taken it over, or its journal there was deleted"
            raise InputError(f"Cannot write {self.name}: {cause}") from None
        with atomic_write(self._generation) as file:
            file.write(str(self._journal.generation).encode())

    def _at_the_end(self, kind: type[BaseException] | None, *_: object) -> None:
        """Store the output if the run has ended, and otherwise only what its journal has gained."""
        if kind:
            with suppress(InputError), store_errors("write", self._url):
                self._copy_journal()
                if not self.journal_path.stat().st_size:
                    self._journal.remove()
            return
        try:
            with store_errors("write", self._url):
                self._copy_journal()
                self._put(self._digests)
                self._put(self.path)
                if self.journal_path == self.path:
                    self._journal.remove()
        except InputError as error:
            sequel = "The same command writes them." * (not self._is_taken_over)
            raise InputError(
                f"{error}. This run's answers are in its journal on this machine. {sequel}".strip()
            ) from None
        if self.journal_path != self.path:
            with writing_errors(self.path):
                self.path.unlink()

    def _stored_path(self, path: Path) -> str:
        return f"{self._stored_at.rpartition('/')[0]}/{path.name}"

    def _get(self, path: Path) -> None:
        if self._filesystem.isfile(self._stored_path(path)):
            with atomic_write(path) as file:
                download(f"{self._parent}/{path.name}", file)
        else:
            path.unlink(missing_ok=True)

    def _put(self, path: Path) -> None:
        if path.exists():
            self._filesystem.put_file(str(path), self._stored_path(path), **self._upload_options)
        elif self._filesystem.isfile(self._stored_path(path)):
            self._filesystem.rm_file(self._stored_path(path))

    @property
    def _upload_options(self) -> dict[str, int]:
        # By itself s3fs would hold ten parts of 50 MiB at once.
        return {"chunksize": 2**24, "max_concurrency": 1} if self._url.startswith(("s3://", "s3a://")) else {}
