{{- /* Here rather than in crds/, which Helm never upgrades. The files carry the annotations that keep them on uninstall. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
---
{{ $.Files.Get $path }}
{{- end }}
