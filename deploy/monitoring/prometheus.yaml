# Beside it go ca.pem and a viewer's token.
global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ddpctl
    scheme: https
    tls_config: {ca_file: ca.pem}
    authorization: {credentials_file: viewer.token}
    static_configs:
      - targets: ["head.example.com:7471"]
