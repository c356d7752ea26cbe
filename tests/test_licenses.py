"""The licenses of the packages in the default install."""

import importlib.metadata
import re
import tomllib

from packaging.requirements import Requirement

from tests.helpers import ROOT

GPL = re.compile(r"\bA?GPL|GNU (Affero )?General Public")
WHEEL_LICENSE = re.compile(r"License for .* binary wheels: (.*)")


def get_default_distributions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pending, distributions = [*map(Requirement, project["dependencies"])], {}
    while pending:
        requirement = pending.pop()
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in distributions:
                distribution = importlib.metadata.distribution(requirement.name)
                distributions[requirement.name, extra] = distribution
                pending += [
                    dependency
                    for dependency in map(Requirement, distribution.requires or ())
                    if not dependency.marker or dependency.marker.evaluate({"extra": extra})
                ]
    return {distribution.name: distribution for distribution in distributions.values()}


def get_declared_licenses(distribution):
    """Returns the licenses in the metadata, and the one that a wheel states for its binaries."""
    metadata = distribution.metadata
    licenses = [
        metadata.get(key, "").partition("\n")[0] for key in ("License", "License-Expression")
    ]
    licenses += [line for line in metadata.get_all("Classifier", ()) if line.startswith("License")]
    for file in distribution.files:
        if file.name == "LICENSES_bundled.txt":
            licenses += WHEEL_LICENSE.findall(file.read_text("utf-8"))
    return licenses


def test_default_install_has_no_gpl_package():
    licenses = {name: get_declared_licenses(d) for name, d in get_default_distributions().items()}
    assert {"jaxlib", "pillow"} <= set(licenses)
    assert [name for name, texts in licenses.items() if any(map(GPL.search, texts))] == []
