//! `witgate render` with each engine, beside `helm template` making the same objects.

use anyhow::{Result, ensure};
use rand::{prelude::*, rngs::StdRng};
use serde_json::{Value, json};
use witgate_tests::text;

use crate::{
    kit::{Cost, Folder, Report, measure, seed, setting},
    support::object,
};

/// Helm takes it too, once `.Parameters` has become `$.Values.parameters`.
const GO: &str = r#"
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Name }}-quota
  namespace: {{ .Name }}
spec:
  hard: {{- toYaml .Parameters.hard | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: about
  namespace: {{ .Name }}
data:
  tier: {{ .Labels.tier | default "standard" | upper | quote }}
  {{- range $key, $value := .Annotations }}
  {{ $key | replace "/" "_" }}: {{ $value | quote }}
  {{- end }}
{{- $subject := . }}
{{- range .Parameters.roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ . }}
  namespace: {{ $subject.Name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ . }}}
subjects:
- {kind: Group, name: {{ printf "%s-%s" $subject.Labels.team . | quote }}}
{{- end }}
"#;

const JINJA: &str = r#"
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ subject.metadata.name }}-quota
spec:
  hard: {{ parameters.hard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: about
data:
  tier: {{ subject.metadata.labels.tier | default("standard") | upper }}
{% for key, value in subject.metadata.annotations | items %}
  {{ key | replace("/", "_") }}: {{ value }}
{% endfor %}
{% for role in parameters.roles %}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ role }}}
subjects:
- {kind: Group, name: {{ subject.metadata.labels.team ~ "-" ~ role }}}
{% endfor %}
"#;

pub(crate) async fn run(report: &mut Report) -> Result<()> {
    let count = setting("NAMESPACES", 2000);
    benchmark(report, 1, 3)?;
    for [(few, small), (many, large)] in [[(count / 10, 3), (count, 3)], [(20, 40), (20, 400)]] {
        let (before, after) = (benchmark(report, few, small)?, benchmark(report, many, large)?);
        for (before, after) in before.into_iter().zip(after) {
            report.tenfold(format_args!("{many} namespaces with {large} roles"), before, after);
        }
    }
    // Its objects are its own, so it stands beside itself.
    let (small, large) = (component(count / 10)?, component(count)?);
    report.row(format_args!("Rust, {count} namespaces"), large, format_args!("{} namespaces", count / 10), small);
    report.tenfold("Rust", small, large);
    Ok(())
}

fn namespaces(count: usize) -> Vec<Value> {
    let mut random = StdRng::seed_from_u64(seed());
    let namespace = |number| {
        let mut labels = json!({"team": format!("team-{}", random.random_range(0..50))});
        if random.random_bool(0.5) {
            labels["tier"] = json!("gold");
        }
        let annotation = |index| (format!("example.com/note-{index}"), json!(format!("n{:x}", random.random::<u64>())));
        let annotations: Value = (0..4).map(annotation).collect();
        let metadata = json!({"name": format!("project-{number}"), "labels": labels, "annotations": annotations});
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    };
    (0..count).map(namespace).collect()
}

/// The cost of Jinja and of Go templates.
fn benchmark(report: &mut Report, count: usize, roles: usize) -> Result<Vec<Cost>> {
    let names: Value = (0..roles).map(|number| format!("role-{number}")).collect();
    let parameters = json!({"hard": {"pods": "40", "requests.cpu": "8", "requests.memory": "32Gi"}, "roles": names});
    let subjects = namespaces(count);
    let (helm_cost, expected) = helm(&subjects, &parameters)?;
    ensure!(expected.len() == count * (roles + 2), "Helm made {} objects", expected.len());
    let mut costs = Vec::new();
    for (engine, source) in [("Jinja", json!({"jinja": JINJA})), ("Go", json!({"goTemplate": GO}))] {
        let (cost, objects) = render(&subjects, source, &parameters)?;
        let difference = objects.iter().zip(&expected).find(|(object, expected)| object != expected);
        ensure!(objects == expected, "{engine} and Helm make different objects: {difference:?}");
        let job = format!("{engine}, {count} × {} objects", roles + 2);
        let ratio = report.row(&job, cost, "`helm template`", helm_cost);
        report.require(ratio >= 2.0, format_args!("{job}: the target is half of Helm's CPU"));
        costs.push(cost);
    }
    Ok(costs)
}

fn component(count: usize) -> Result<Cost> {
    let (cost, mut objects) = render(&namespaces(count), json!({"file": "namespace-starter.wasm"}), &json!({}))?;
    objects.dedup_by_key(|object| object["metadata"]["namespace"].clone());
    ensure!(objects.len() == count, "only {} of {count} namespaces got objects", objects.len());
    Ok(cost)
}

fn render(subjects: &[Value], source: Value, parameters: &Value) -> Result<(Cost, Vec<Value>)> {
    let (folder, spec) = (Folder::new()?, json!({"forEach": {}, "source": source, "parameters": parameters}));
    folder.write_yaml("template.yaml", &[object("ClusterWasmTemplate", "starter", spec)])?;
    folder.write_yaml("namespaces.yaml", subjects)?;
    objects_in(measure::command(folder.witgate("render -f template.yaml -f namespaces.yaml"), 0)?)
}

fn helm(subjects: &[Value], parameters: &Value) -> Result<(Cost, Vec<Value>)> {
    let subject = |namespace: &Value| {
        let metadata = &namespace["metadata"];
        json!({"Name": metadata["name"], "Labels": metadata["labels"], "Annotations": metadata["annotations"]})
    };
    let (folder, body) = (Folder::new()?, GO.replace(".Parameters", "$.Values.parameters"));
    folder.write("Chart.yaml", "{apiVersion: v2, name: starter, version: 1.0.0}")?;
    folder.write("templates/all.yaml", ["{{- range .Values.subjects }}\n---", &body, "{{- end }}"].concat())?;
    folder.write_yaml(
        "values.yaml",
        &[json!({"subjects": Vec::from_iter(subjects.iter().map(subject)), "parameters": parameters})],
    )?;
    objects_in(measure::command(folder.command("helm", "template starter ."), 0)?)
}

/// In one order.
fn objects_in((cost, yaml): (Cost, String)) -> Result<(Cost, Vec<Value>)> {
    let mut objects: Vec<_> = witgate_yaml::parse(&yaml)?.into_iter().map(|document| document.value).collect();
    objects.sort_by_cached_key(|object| {
        ["/metadata/namespace", "/kind", "/metadata/name"].map(|at| text(object, at).to_owned())
    });
    Ok((cost, objects))
}
