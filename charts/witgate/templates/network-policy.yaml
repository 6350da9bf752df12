{{- if .Values.networkPolicy.enabled }}
{{- if not .Values.networkPolicy.from }}
{{- fail "networkPolicy.from must name the API servers' addresses, or no admission request could arrive" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "witgate.metadata" (list . "witgate") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "witgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: https}]
      from:
        - podSelector:
            matchLabels:
              {{- include "witgate.selector" . | nindent 14 }}
        # Konnectivity's agents, as GKE and AKS label them.
        {{- range list "k8s-app" "app" }}
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
          podSelector: {matchLabels: { {{- . }}: konnectivity-agent}}
        {{- end }}
        {{- toYaml .Values.networkPolicy.from | nindent 8 }}
{{- end }}
