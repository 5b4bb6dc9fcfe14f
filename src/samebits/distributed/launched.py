"""What `samebits run` does for the ranks of a job."""

from samebits.distributed import models, takeover


def install() -> None:
    takeover.cover_all()
    models.register_all()
