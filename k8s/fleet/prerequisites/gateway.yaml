# Only for ingresses, and for a cluster with a gatewayUrl. Give it your own class and certificate.
# If its proxies run in another namespace, as Envoy Gateway's do, label that forebay.dev/caller=true.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: forebay, namespace: forebay-fleet}
spec:
  gatewayClassName: envoy
  listeners:
    - name: workers
      port: 8443
      protocol: HTTPS
      tls: &tls {certificateRefs: [{name: gateway-certificate}]}
      allowedRoutes: &tenants
        namespaces:
          from: Selector
          selector:
            matchExpressions: [{key: forebay.dev/tenant, operator: Exists}]
    - {name: https, port: 443, protocol: HTTPS, tls: *tls, allowedRoutes: *tenants}
    - {name: http, port: 80, protocol: HTTP, allowedRoutes: *tenants}
