"""`liftline demo`."""

from typing import TYPE_CHECKING

from liftline.command import Command
from liftline.options import option, settings
from liftline.settings import Execution

if TYPE_CHECKING:
    from liftline.result import Result


@settings
class Demo(Execution):
    out: str = option("The folder for the results. An earlier demo in it is replaced.", "DIR", "runs/demo")


@Command
def demo(options: Demo) -> "Result":
    """Run on a simulated trial, and show the result beside the known truth.

    Example:
      liftline demo --out runs/demo
    """
    from liftline.uplift import demo

    return demo.run(options.out, options)
