global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Compose's DNS gives one address for each container, so `--scale` needs no change here.
scrape_configs:
  - job_name: forebay-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9100, refresh_interval: 15s}
  - job_name: forebay-gateway
    dns_sd_configs:
      - {names: [gateway], type: A, port: 9100, refresh_interval: 15s}
  - job_name: vllm
    dns_sd_configs:
      - {names: [vllm], type: A, port: 8000, refresh_interval: 15s}
