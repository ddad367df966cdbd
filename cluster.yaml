# An autoscaling AWS cluster for raylm: a CPU head, and spot GPU workers from zero. See docs/clusters.md.
# Replace YOUR-BUCKET, then run `ray up cluster.yaml` in this folder.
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
    # What a bare `python pipelines/pretrain.py` goes by. With `cuda` it waits for GPUs and never trains on the head.
    - --env RAYLM_STORAGE=s3://YOUR-BUCKET/raylm
    - --env RAYLM_DEVICE=cuda
    - --env 'RAYLM_WORKERS=[1,4]'

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}  # For tokenizing.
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
      # Ray gives only the head this profile by itself, and workers need the bucket too.
      IamInstanceProfile: {Name: ray-autoscaler-v1}
      # Each worker keeps a copy of the prepared data: two bytes a token, or four above 65,536 ids.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]

file_mounts:
  ~/checkout: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# Left out, Ray's default would install a nightly build.
setup_commands:
  - pip install --constraint ~/checkout/constraints.txt ~/checkout

# A job runs where the head was started. The dashboard is reached through `ray dashboard cluster.yaml` only.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/checkout && ulimit -n 65536 && ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
