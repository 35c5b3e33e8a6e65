apiVersion: 1
providers:
  - name: forebay
    type: file
    options: {path: /var/lib/dashboards}
