# An autoscaling AWS cluster for raylm: a head, spot CPU nodes that tokenize, and spot GPU nodes that train.
# docs/launching.md explains it. Create the roles of cluster-iam.yaml and replace YOUR-BUCKET. Then run
# `ray up cluster.yaml` in this folder.
cluster_name: raylm
auth_mode: token
max_workers: 8  # The sum over both kinds of worker, so that idle CPU nodes never keep a GPU node from starting.
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: raylm
  run_options:
    # These are the defaults for a job that gives no settings, such as `python pipelines/pretrain.py`.
    # With `cuda`, a job waits for GPU workers and never trains on the head.
    - --env RAYLM_STORAGE=s3://YOUR-BUCKET/raylm
    - --env RAYLM_DEVICE=cuda
    - --env 'RAYLM_WORKERS=[1,4]'
    # The most that a node keeps of the prepared data. If you raise it, enlarge the disks by as much.
    - --env RAYLM_NODE_CACHE_GB=50

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}  # The other four cores are left to Ray and to the job's driver.
    # Only the nodes with this label tokenize, so the autoscaler rents no GPU for that.
    labels: &prepares_data {ray-subcluster: raylm-data}
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: raylm-head}
      # EC2 resolves this name to the newest Deep Learning Base GPU AMI of the region, which has Docker and NVIDIA's
      # driver. The torch on PyPI needs driver 580 or newer, and Ray's default image has a much older one.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # The disk holds the machine image, the container with torch, the cache of shards and one checkpoint.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 250, VolumeType: gp3, Throughput: 500, DeleteOnTermination: true}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    labels: *prepares_data
    node_config:
      InstanceType: m6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raylm-worker}
      ImageId: *image
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: rayproject/ray:2.61.0-py311-gpu
    node_config:
      InstanceType: g6e.2xlarge  # One L40S with 48 GB. `raylm plan RECIPE --gpu L40S` says whether a recipe fits.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raylm-worker}
      ImageId: *image
      BlockDeviceMappings: *disk

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Always set this: Ray's default commands can install a nightly build of Ray.
setup_commands:
  - pip install --constraint ~/checkout/constraints.txt ~/checkout
head_setup_commands:
  - pip install boto3  # The autoscaler calls EC2 through it.

# A job runs in the folder where the head was started, hence the `cd`.
# The dashboard listens on loopback only. Reach it with `ray dashboard cluster.yaml`.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/checkout && ulimit -n 65536 && ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
  # The watcher turns EC2's spot notice into a drain of this node, so that a run saves its step before the node is gone.
  - >-
    nohup setsid --fork python -m raylm.cluster.spot --endpoint=http://169.254.169.254 --address=$RAY_HEAD_IP:6379
    < /dev/null > /tmp/raylm-spot.log 2>&1
