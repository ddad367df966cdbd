# An autoscaling AWS cluster for raylm: a CPU head, and spot GPU workers that start when a job needs them.
# docs/clusters.md explains it. Replace YOUR-BUCKET, then run `ray up cluster.yaml` in this folder.
cluster_name: raylm
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  head_image: rayproject/ray:2.61.0-py311-cpu
  container_name: raylm
  run_options:
    # These are the defaults for a job that gives no settings, such as `python pipelines/pretrain.py`.
    # With `cuda`, a job waits for GPU workers and never trains on the head.
    - --env RAYLM_STORAGE=s3://YOUR-BUCKET/raylm
    - --env RAYLM_DEVICE=cuda
    - --env 'RAYLM_WORKERS=[1,4]'

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}  # The head's CPUs tokenize the data.
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      InstanceMarketOptions: {MarketType: spot}
      # By default, Ray gives this profile to the head alone. The workers need it too, to reach the bucket.
      IamInstanceProfile: {Name: ray-autoscaler-v1}
      # Each worker keeps a copy of the prepared data: two bytes a token, or four if the vocabulary has more
      # than 65,536 token ids.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Always set this: Ray's default commands can install a nightly build of Ray.
setup_commands:
  - pip install --constraint ~/checkout/constraints.txt ~/checkout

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
