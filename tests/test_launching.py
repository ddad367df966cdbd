"""The shipped cluster files against moto and Ray's own launcher code, and the spot watcher against a stand-in."""

import json
import os
import re
import shlex
import socket
import subprocess
from collections import Counter
from datetime import UTC, datetime
from fnmatch import fnmatch
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from raylm.cluster import spot
from raylm.cluster.internals import NodeType
from raylm.cluster.resources import DATA_NODE_LABEL, WorkerResources
from raylm.errors import RaylmError
from raylm.settings import recipe
from raylm.settings.config import ClusterSettings
from tests.clusters import MetadataService
from tests.support import ROOT

NOTICE = (200, '{"action": "terminate", "time": "2017-09-18T08:22:00Z"}')  # The example in EC2's user guide.
DEADLINE = datetime(2017, 9, 18, 8, 22, tzinfo=UTC)


@pytest.fixture
def config(monkeypatch):
    """cluster.yaml, validated and with Ray's defaults filled in."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    return config


def container_variables(config):
    return dict(re.findall(r"(RAYLM_\w+)=([^'\s]+)", " ".join(config["docker"]["run_options"])))


def test_cluster_yaml_is_pinned_closed_and_trains_on_gpus(config, monkeypatch):
    import ray

    node_types = config["available_node_types"]
    assert f":{ray.__version__}-" in config["docker"]["image"]
    assert node_types["gpu"]["docker"]["worker_image"] == config["docker"]["image"].replace("-cpu", "-gpu")
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["auth_mode"] == "token"
    assert node_types["gpu"]["min_workers"] == node_types["cpu"]["min_workers"] == 0

    for name, value in container_variables(config).items():
        monkeypatch.setenv(name, value)
    head = NodeType(node_types["head"]["resources"], max_count=1)
    workers = [NodeType(node_types[name]["resources"], node_types[name]["max_workers"]) for name in ("cpu", "gpu")]
    found = WorkerResources.for_nodes(ClusterSettings(), present=[head], possible=[head, *workers], is_private=False)
    assert (found.on_gpus, found.min_workers, found.max_workers, found.capacity) == (True, 1, 4, 4)


def test_the_autoscaler_rents_gpus_for_workers_and_never_for_tokenizing(config):
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN

    autoscaling = AutoscalingConfig(config, skip_content_hash=True)

    def launched(*requests):
        request = SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=autoscaling.get_node_type_configs(),
            max_num_nodes=autoscaling.get_max_num_nodes(),
            resource_requests=ResourceRequestUtil.group_by_count(list(requests)),
        )
        counts = Counter()
        for launch in ResourceDemandScheduler().schedule(request).to_launch:
            counts[launch.instance_type] += launch.count
        del counts["head"]  # It is up already, which this request does not say.
        return counts

    selector = [(key, LABEL_OPERATOR_IN, [value]) for key, value in DATA_NODE_LABEL.items()]
    tokenizing = [ResourceRequestUtil.make({"CPU": 1}, label_selectors=[selector])] * 200
    training = [ResourceRequestUtil.make({"CPU": 1, "GPU": 1})] * 4
    assert launched(*tokenizing) == {"cpu": 4}
    assert launched(*tokenizing, *training) == {"cpu": 4, "gpu": 4}
    assert launched(*[ResourceRequestUtil.make({"CPU": 1})] * 200)["gpu"] == 4  # So it is the label that prevents it.
    assert config["available_node_types"]["head"]["labels"] == DATA_NODE_LABEL


@pytest.fixture
def aws(s3, config, monkeypatch):
    """Points every boto3 client at moto, and returns a function that makes one."""
    import boto3
    from ray.autoscaler._private.aws import utils

    (address,) = parse_qs(urlsplit(s3("")).query)["endpoint_override"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    yield lambda service: boto3.client(service, config["provider"]["region"])
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def rights_of_profile(iam, name):
    """Return the ARN of an instance profile's role, and the pairs of an action and a resource that it allows."""
    (role,) = iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]
    role_name = {"RoleName": role["RoleName"]}
    documents = [
        iam.get_role_policy(**role_name, PolicyName=policy)["PolicyDocument"]
        for policy in iam.list_role_policies(**role_name)["PolicyNames"]
    ]
    for policy in iam.list_attached_role_policies(**role_name)["AttachedPolicies"]:
        documents.append(
            iam.get_policy_version(PolicyArn=policy["PolicyArn"], VersionId="v1")["PolicyVersion"]["Document"]
        )
    documents = [yaml.safe_load(str(document)) for document in documents]  # moto returns some as Python's `repr`.
    statements = [statement for document in documents for statement in document["Statement"]]
    assert {statement["Effect"] for statement in statements} == {"Allow"}
    return role["Arn"], {(action, statement["Resource"]) for statement in statements for action in statement["Action"]}


def allows(rights, action, resource):
    return any(fnmatch(action, actions) and fnmatch(resource, resources) for actions, resources in rights)


@pytest.mark.slow
def test_rays_aws_bootstrap_gives_each_node_its_rights_image_and_disk(config, aws):
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.aws.config import bootstrap_aws
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    aws("cloudformation").create_stack(
        StackName="raylm",
        TemplateBody=json.dumps(yaml.safe_load((ROOT / "cluster-iam.yaml").read_text())),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "mine"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    node_types = bootstrap_aws(AWSNodeProvider.fillout_available_node_types_resources(config))["available_node_types"]

    iam, ec2 = aws("iam"), aws("ec2")
    profiles = {profile["InstanceProfileName"] for profile in iam.list_instance_profiles()["InstanceProfiles"]}
    assert profiles == {"raylm-head", "raylm-worker"}  # Ray has not fallen back on a profile of its own.
    head_role, head_rights = rights_of_profile(iam, node_types["head"]["node_config"]["IamInstanceProfile"]["Name"])
    assert not allows(head_rights, "iam:PassRole", head_role)

    for name, node_type in node_types.items():
        node = dict(node_type["node_config"])
        role, rights = rights_of_profile(iam, node["IamInstanceProfile"]["Name"])
        assert allows(rights, "s3:ListBucket", "arn:aws:s3:::mine")
        for action in ("s3:GetObject", "s3:PutObject", "s3:DeleteObject"):
            assert allows(rights, action, "arn:aws:s3:::mine/raylm/runs")
            assert not allows(rights, action, "arn:aws:s3:::another/raylm/runs")
        assert allows(rights, "ec2:RunInstances", "any") == (name == "head")
        if name != "head":
            assert allows(head_rights, "iam:PassRole", role)

        assert node["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu")
        parameter = node["ImageId"].removeprefix("resolve:ssm:")
        assert allows(head_rights, "ssm:GetParameters", f"arn:aws:ssm:us-west-2::parameter{parameter}")

        (disk,) = node["BlockDeviceMappings"]
        images_gb, checkpoint_gb = 150, 13  # An allowance for the machine image and the container, and gpt-1b's size.
        assert disk["Ebs"]["VolumeSize"] >= images_gb + checkpoint_gb + int(
            container_variables(config)["RAYLM_NODE_CACHE_GB"]
        )

        (instance,) = ec2.describe_instance_types(InstanceTypes=[node["InstanceType"]])["InstanceTypes"]
        gpus = instance.get("GpuInfo", {}).get("Gpus", [])
        assert [(gpu["Name"], gpu["Count"]) for gpu in gpus] == ([("L40S", 1)] if name == "gpu" else [])
        assert 1 <= node_type["resources"]["CPU"] <= instance["VCpuInfo"]["DefaultVCpus"]

        # Ray's own validation does not look inside `node_config`. It passes that on to EC2 like this.
        node.update(SubnetId=node.pop("SubnetIds")[0], MinCount=1, MaxCount=1)
        validate_parameters(node, ec2.meta.service_model.operation_model("RunInstances").input_shape)


def test_cluster_yaml_starts_the_watcher_on_workers_after_ray(config):
    """The command is only read. Running it would call EC2's metadata address."""
    *_, start_ray, start_watcher = config["worker_start_ray_commands"]
    assert "ray start --address=$RAY_HEAD_IP:6379 " in start_ray
    assert f"python -m {spot.__name__} --endpoint=http://" in start_watcher
    assert "--address=$RAY_HEAD_IP:6379 " in start_watcher
    assert spot.__name__ not in " ".join(config["head_start_ray_commands"])


def test_the_slurm_example_is_valid_shell_with_valid_settings():
    (script,) = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/launching.md").read_text(), re.MULTILINE | re.DOTALL)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    name, *settings = shlex.split(script.partition("raylm pretrain")[2])
    assert recipe.load(name, *settings).cluster.address == "$head"


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(spot, "POLL_SECONDS", 0.01)
    with MetadataService() as service:
        yield service


def test_the_watcher_outlasts_bad_answers_and_a_failed_drain(service, caplog):
    service.answers = [(404, ""), (503, ""), (503, ""), (200, "<html>"), (200, '{"time": 3}'), (404, ""), NOTICE]
    deadlines = []

    def drain(deadline):
        deadlines.append(deadline)
        if len(deadlines) == 1:
            raise RaylmError("The head is busy.")

    spot.watch(urlsplit(service.url), drain)
    assert deadlines == [DEADLINE, DEADLINE]
    assert caplog.text.count("status 503") == 1
    assert caplog.text.count("not a spot notice") == 2


def test_the_watcher_uses_no_proxy_and_explains_a_service_that_is_down(service, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        closed_url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        for name in [name for name in os.environ if name.lower() == "no_proxy"]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", closed_url)
        assert spot.read_notice(urlsplit(service.url)) is None
        with pytest.raises(RaylmError, match=f"The request to {closed_url} failed"):
            spot.read_notice(urlsplit(closed_url))


@pytest.mark.parametrize("words", [[], ["--endpoint=127.0.0.1"], ["--endpoint=http://127.0.0.1:port"]])
def test_the_watcher_does_not_start_without_a_valid_endpoint(words, capsys, monkeypatch):
    monkeypatch.setattr(spot.internals, "worker_node_addresses", lambda address: pytest.fail("It started."))
    with pytest.raises(SystemExit, match="2"):
        spot.main([*words, "--address=127.0.0.1:9"])
    assert "--endpoint" in capsys.readouterr().err.splitlines()[-1]
