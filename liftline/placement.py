"""The options that say where training runs."""

from typing import Literal

from liftline.options import option, settings
from liftline.settings import Execution


@settings
class Placement(Execution):
    trainer: Literal["local", "vertex"] = option("Where training runs: here, or on Vertex AI.", default="local")
    checkpoints: str | None = option("A folder from which a killed `train` resumes when run again.", "DIR", None)
    vertex_project: str | None = option("The project for Vertex AI, if not Beam's --project.", "ID", None)
    vertex_region: str | None = option("The region for Vertex AI, if not Beam's --region.", "NAME", None)
    vertex_machine: str | None = option(
        "The type of each Vertex AI machine, if not one to suit its GPUs.", "TYPE", None
    )
    vertex_gpu: str | None = option("The type of its GPUs, if not NVIDIA_L4 or the machine's own.", "TYPE", None)
    vertex_gpus: int = option("The GPUs of each machine; 0 trains on its CPU.", "N", 1, least=0, most=16)
    vertex_workers: int = option("The machines that train together.", "N", 1, least=1, most=256)
    vertex_image: str | None = option("An image with Liftline's libraries, which saves installing them.", "URI", None)
    vertex_account: str | None = option("The service account to train as, if not Vertex AI's own.", "EMAIL", None)
    vertex_endpoint: str | None = option("The address of Vertex AI, if not the region's.", "URL", None)
