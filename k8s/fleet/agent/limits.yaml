apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: forebay-agent}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: the-agent
      expression: request.userInfo.username == 'system:serviceaccount:forebay-fleet:agent'
  variables:
    - {name: resource, expression: request.resource.resource}
    - name: labels
      expression: "object != null && has(object.metadata.labels) ? object.metadata.labels : {}"
    - name: oldLabels
      expression: "oldObject != null && has(oldObject.metadata.labels) ? oldObject.metadata.labels : {}"
  validations:
    - message: The agent writes only objects whose names start with forebay-.
      expression: variables.resource in ['nodes', 'namespaces'] || request.name.startsWith('forebay-')
    - message: The agent writes only in namespaces with the label forebay.dev/tenant.
      expression: >-
        variables.resource == 'namespaces' || namespaceObject == null ||
        'forebay.dev/tenant' in namespaceObject.metadata.labels
    - message: The agent makes only namespaces that enforce Pod Security's restricted.
      expression: >-
        variables.resource != 'namespaces' || variables.labels['pod-security.kubernetes.io/enforce'] == 'restricted'
    - message: On a node the agent changes only the labels of pools.
      expression: >-
        variables.resource != 'nodes' || (
          object.spec == oldObject.spec &&
          object.metadata.?annotations == oldObject.metadata.?annotations &&
          [variables.labels, variables.oldLabels].all(labels, labels.all(name,
            name.startsWith('pool.forebay.dev/') || variables.labels[?name] == variables.oldLabels[?name])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: forebay-agent}
spec:
  policyName: forebay-agent
  validationActions: [Deny]
