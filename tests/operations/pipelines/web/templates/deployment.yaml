{{- /* Written as charts are: with nulls, empty values and quantities in any form. */ -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
  annotations: {{ toJson .Values.annotations }}
spec:
  selector: {matchLabels: {app: server}}
  template:
    metadata:
      labels: {app: server}
      annotations: {}
    spec:
      serviceAccountName: web
      hostNetwork: false
      imagePullSecrets: []
      nodeSelector: {}
      affinity:
      initContainers:
        - {name: setup, image: "registry.example.com:5000/setup:2", args: [""]}
      containers:
        - {{- include "web.container" . | nindent 10 }}
          ports: [{containerPort: 8080}]
          env:
            - {name: EMPTY, value: ""}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
          resources:
            limits: {cpu: 1, memory: 1.5Gi, ephemeral-storage: 2048Mi}
            requests: {cpu: 0.25}
          livenessProbe: {httpGet: {port: 8080}, initialDelaySeconds: 0}
          readinessProbe: {grpc: {port: 8080}}
          lifecycle: {preStop: {httpGet: {port: 8080}}}
          securityContext: {allowPrivilegeEscalation: false, runAsUser: 0}
          volumeMounts: [{name: scratch, mountPath: /tmp, readOnly: false}]
      volumes:
        - name: scratch
        - {name: cache, emptyDir: {sizeLimit: 1000M}}
        - {name: settings, configMap: {name: settings}}
        - {name: facts, downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}}
        - {name: token, projected: {sources: [{serviceAccountToken: {path: token}}]}}
        - {name: logs, hostPath: {path: /var/log}}
