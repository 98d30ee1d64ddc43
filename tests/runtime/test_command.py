"""What `help` and an editor show of the commands, and which options each one has."""

import inspect
import pydoc
import re
from pathlib import Path

import jedi
import pytest

import liftline
from liftline import pipelines, stubs, trainer, transforms

COMMANDS = {"nightly": liftline.nightly, "demo": liftline.demo} | {
    f"{product}.{name}": getattr(package, name)
    for product, package in {"uplift": liftline.uplift, "recs": liftline.recs}.items()
    for name in package.__all__
    if name != "load"
}


def editor(code):
    project = jedi.Project(Path(liftline.__file__).parent.parent)
    return jedi.Script(code, project=project, environment=jedi.InterpreterEnvironment())


def having(option):
    return {name for name, function in COMMANDS.items() if option in inspect.signature(function).parameters}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_every_parameter_a_type_and_a_description(name):
    text = pydoc.plain(pydoc.render_doc(COMMANDS[name]))
    signature, _, described = text.partition("Args:")
    for parameter in inspect.signature(COMMANDS[name]).parameters:
        assert re.search(rf"\b{parameter}: \w", signature) and re.search(rf"^ +{parameter}: \S", described, re.M)
    assert "Returns:" in described


@pytest.mark.parametrize("package", stubs.PACKAGES, ids=lambda package: package.__name__)
def test_the_stubs_are_current(package):
    assert stubs.stub_path(package).read_text() == stubs.stub_text(package), "Run `python -m liftline.stubs`."


def test_an_editor_completes_a_commands_options_and_its_result():
    call = editor("import liftline\nliftline.uplift.run('trial.csv', treat")
    assert "treatment=" in [completion.name for completion in call.complete()]
    signature = call.get_signatures()[0]
    assert "epochs: int=100" in signature.to_string()
    assert "control: The label of the control arm." in signature.docstring()
    result = editor("import liftline\nliftline.uplift.score('run', 'rows.csv', out='out').sco")
    assert [completion.name for completion in result.complete()] == ["scores"]
    loaded = editor("import liftline\nliftline.recs.load('run').recomm")
    assert [completion.name for completion in loaded.complete()] == ["recommend"]


@pytest.mark.parametrize("package", [liftline, pipelines, trainer, transforms], ids=lambda package: package.__name__)
def test_an_editor_sees_the_lazy_exports(package):
    completions = editor(f"import {package.__name__} as package\npackage.").complete()
    assert set(package.__all__) <= {completion.name for completion in completions}


def test_nightly_is_the_function_also_once_its_package_is_imported():
    import liftline.nightly.status

    assert inspect.isfunction(liftline.nightly)


def test_a_command_has_only_the_options_that_it_uses():
    reading_a_run = {"uplift.rules", "uplift.plan", "recs.export"}
    assert COMMANDS.keys() - having("encoding") == {"demo", "uplift.train", "recs.train", *reading_a_run}
    writing_no_table = {"uplift.check", "uplift.prepare", "uplift.evaluate", "recs.evaluate", "nightly", "demo"}
    assert COMMANDS.keys() - having("to_bigquery") == writing_no_table | reading_a_run


def test_a_shared_config_file_may_hold_options_that_the_command_lacks(tmp_path):
    (config := tmp_path / "shared.toml").write_text('encoding = "cp1252"\nto-bigquery = "shop.crm"\nk = 3')
    with pytest.raises(liftline.UsageError, match="holds no finished run"):
        liftline.uplift.train(tmp_path, config=config)
    with pytest.raises(liftline.UsageError, match="no option 'encoding'"):
        liftline.uplift.train(tmp_path, encoding="cp1252")
