"""Build the package from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {name: settings[f"{name}_requirements"].split() for name in ("maps", "sentences", "captions", "nwb", "mne")}

setup(
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license_expression=settings["license"],
    packages=find_packages(include=["neural_encoding*"]),
    package_data={"neural_encoding": ["py.typed", "report/assets/*"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras | {"dev": settings["dev_requirements"].split() + extras["maps"] + extras["captions"]},
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["neural_encoding=neural_encoding._modidx:d"],
    },
)
