_target_: runner.backends.server.vllm.Vllm
name: vllm
python: null
attention: auto
url: null
command: vllm serve
args: null
served_name: null
api_key_env: null
prefix_cache: false
ready_timeout_s: null
request_timeout_s: 300
