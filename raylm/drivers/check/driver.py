"""Runs the checks of `raylm check`: first on one node of each kind, and then on all workers as a process group."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial

from raylm.cluster.session import Cluster
from raylm.drivers import planning
from raylm.drivers.check import probes
from raylm.drivers.check.findings import Check, Finding
from raylm.drivers.jobs import JobBuilder
from raylm.errors import RaylmError
from raylm.settings.config import Config
from raylm.storage import Place, storage_root
from raylm.terminal import say

PROBE_CONTENT = b"raylm check"


def check(config: Config, recipes: list[tuple[str, Config]]) -> Check:
    """Check the cluster and storage that `config` names, and measure the recipes, each of which has a name."""
    named_recipes = [_with_blueprint(name, recipe) for name, recipe in recipes]
    configs = [recipe.config for recipe in named_recipes] or [config]

    with ExitStack() as stack:
        findings = []
        folders = []
        for location in _storage_locations(configs):
            try:
                folders.append(stack.enter_context(_probe_folder(location)))
            except RaylmError as error:
                findings.append(Finding("storage", str(location), "failed", str(error)))

        request = probes.Request(configs=configs, recipes=named_recipes, folders=folders)
        cluster = stack.enter_context(Cluster(config.cluster))
        findings += _check_nodes(cluster, request)
        findings += _check_group(cluster, request, earlier=findings)
    return Check(findings)


def _with_blueprint(name: str, config: Config) -> probes.NamedRecipe:
    builder = JobBuilder.of(config)
    blueprint = builder.blueprint(planning.expected_vocabulary(builder))
    blueprint.build(device="meta")  # This reports a mistake in a user's family before Ray starts.
    return probes.NamedRecipe(name, builder.config, blueprint)


def _storage_locations(configs: list[Config]) -> list[Place]:
    """Return the folders that would hold the runs and the prepared data."""
    locations = []
    for config in configs:
        locations.append(Place.of(config.run.dir).parent if config.run.dir else storage_root())
        locations.append(Place.of(config.data.cache_dir) if config.data.cache_dir else storage_root())
    return list(dict.fromkeys(locations))


@contextmanager
def _probe_folder(location: Place) -> Iterator[Place]:
    folder = location / f".raylm-check-{uuid.uuid4().hex}"
    (folder / probes.DRIVER_FILE).write(PROBE_CONTENT)
    try:
        yield folder
    finally:
        with suppress(RaylmError):  # The findings matter more than a small folder that is left behind.
            folder.remove()


def _check_nodes(cluster: Cluster, request: probes.Request) -> list[Finding]:
    say("Checking the storage, the device and each fast path.")
    try:
        findings_by_node = cluster.on_each_kind_of_node(partial(probes.check_node, request))
    except RaylmError as error:
        return [Finding("device", cluster.settings.device, "failed", str(error))]

    findings = []
    for node, node_findings in findings_by_node.items():
        if isinstance(node_findings, RaylmError):
            node_findings = [Finding("device", cluster.settings.device, "failed", str(node_findings))]
        findings += [replace(_confirm_reply(finding, request), node=node) for finding in node_findings]
    return findings


def _confirm_reply(finding: Finding, request: probes.Request) -> Finding:
    """A node has passed a storage check only if the driver can read what the node wrote."""
    if finding.kind != "storage" or finding.status != "ok":
        return finding
    reply = finding.figures[probes.REPLY_FILE_KEY]
    if any((folder / reply).exists() and (folder / reply).read() == PROBE_CONTENT for folder in request.folders):
        return replace(finding, figures={})
    return Finding("storage", finding.name, "failed", "The driver cannot read a file that this node wrote there.")


def _check_group(cluster: Cluster, request: probes.Request, earlier: list[Finding]) -> list[Finding]:
    # Workers need their devices, and Ray Train needs a folder that they all share.
    blocking_kinds = ("device", "storage") if cluster.uses_ray else ("device",)
    blockers = [finding.kind for finding in earlier if finding.status == "failed" and finding.kind in blocking_kinds]
    if blockers:
        reason = f"Not run, because a {blockers[0]} check failed."
        skipped = [Finding("recipe", recipe.name, "skipped", reason) for recipe in request.recipes]
        return [Finding("collectives", "all-reduce", "skipped", reason), *skipped]

    say("Checking the collectives, and measuring each recipe." if request.recipes else "Checking the collectives.")
    folder = request.folders[0] if request.folders else storage_root()
    try:
        return cluster.on_process_group(partial(probes.check_group, request), folder)
    except RaylmError as error:
        return [Finding("collectives", "all-reduce", "failed", str(error))]
