# For Ray's cluster launcher, on hosts that you already have: ray up cluster/ray-launcher.yaml
# Each host needs a checkout in ~/oarlock. Make the token once: ray get-auth-token --generate
# Then, on the head: ~/oarlock/scripts/oarlock serve MODEL --gpus 16 --ray-address 10.0.0.1:6379
cluster_name: oarlock
provider:
  type: local
  head_ip: 10.0.0.1
  worker_ips: [10.0.0.2]
auth:
  ssh_user: ubuntu
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
setup_commands:
  - ~/oarlock/scripts/setup
  - grep -q oarlock/.venv ~/.bashrc || echo 'export PATH=~/oarlock/.venv/bin:$PATH RAY_AUTH_MODE=token' >>~/.bashrc
# The launcher needs Ray's autoscaler, so these hosts run Ray with its own defaults and not through cluster/launch.
head_start_ray_commands:
  - ray start --head --port=6379 --include-dashboard=false --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
