//! `witgate test` and `render` where each object looks up, or claims keys among, all the others.

use std::fmt::Display;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::kit::{Cost, Folder, Report, measure, setting};

/// Each finds the two ConfigMaps that have one host.
const POLICIES: [(&str, &str); 3] = [
    (
        "a list in a rule",
        r#"violation contains {"msg": "clashes"} if {
            some other in witgate.list({"apiVersion": "v1", "kind": "ConfigMap"})
            other.metadata.name != input.review.object.metadata.name
            other.data.host == input.review.object.data.host
        }"#,
    ),
    (
        "a list in a comprehension",
        r#"violation contains {"msg": "clashes"} if {
            own := input.review.object
            all := witgate.list({"apiVersion": "v1", "kind": "ConfigMap"})
            names := {other.metadata.name | other := all[_]; other.data.host == own.data.host}
            count(names - {own.metadata.name}) > 0
        }"#,
    ),
    ("claimed keys", "claimed_keys contains input.review.object.data.host"),
];

/// The language, the lookup, an expression that counts what it finds, and whether that is all ConfigMaps. The `lookup`
/// of Go templates takes no selector.
const TEMPLATES: [(&str, &str, &str, bool); 4] = [
    (
        "jinja",
        "a selector of its own",
        "lookup('v1', 'ConfigMap', selector={'team': subject.metadata.name}) | length",
        false,
    ),
    ("jinja", "one selector for all", "lookup('v1', 'ConfigMap', selector={'tier': 'web'}) | length", true),
    ("goTemplate", "a list of its own", r#"len (lookup "v1" "ConfigMap" .Name "").items"#, false),
    ("goTemplate", "one list for all", r#"len (lookup "v1" "ConfigMap" "" "").items"#, true),
];

pub(crate) fn run(report: &mut Report) -> Result<()> {
    for (search, rules) in POLICIES {
        for flags in ["", " --as-cluster"] {
            tenfold(report, format_args!("`test{flags}`, Rego, {search}"), |count| test(rules, flags, count))?;
        }
    }
    for (language, lookup, expression, finds_all) in TEMPLATES {
        let cost = |count| render(language, expression, count, if finds_all { count } else { 1 });
        tenfold(report, format_args!("`render`, {language}, {lookup}"), cost)?;
    }
    Ok(())
}

fn tenfold(report: &mut Report, job: impl Display, cost: impl Fn(usize) -> Result<Cost>) -> Result<()> {
    let count = setting("FILE_OBJECTS", 1000);
    let (small, large) = (cost(count)?, cost(10 * count)?);
    let job = format!("{job}, {} objects", 10 * count);
    report.row(&job, large, format_args!("{count} objects"), small);
    report.require(large.cpu <= small.cpu * 15, format_args!("{job}: the target is 15 times the CPU"));
    Ok(())
}

/// With a Namespace and a ConfigMap for each team. The first two teams have one host.
fn folder(kind: &str, spec: Value, count: usize) -> Result<Folder> {
    let team = |number: usize| {
        let name = format!("team-{number}");
        let metadata = json!({"name": name, "namespace": name, "labels": {"team": name, "tier": "web"}});
        let data = json!({"host": format!("{}.example.com", number.max(1))});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        [namespace, json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})]
    };
    let resource = json!({"apiVersion": "witgate.dev/v1alpha1", "kind": kind, "metadata": {"name": "p"}, "spec": spec});
    let folder = Folder::new()?;
    folder.write_yaml("all.yaml", &Vec::from_iter((0..count).flat_map(team).chain([resource])))?;
    Ok(folder)
}

fn test(rules: &str, flags: &str, count: usize) -> Result<Cost> {
    let kinds = json!([{"apiGroups": [""], "kinds": ["ConfigMap"]}]);
    let spec = json!({"match": {"kinds": kinds}, "source": {"rego": format!("package p\n{rules}")}});
    let folder = folder("ClusterWasmPolicy", spec, count)?;
    let (cost, printed) = measure::command(folder.witgate(&format!("test -f all.yaml{flags}")), 1)?;
    ensure!(printed.matches("clashes").count() == 2, "`test{flags}` does not find the one pair: {printed:.500}");
    Ok(cost)
}

fn render(language: &str, expression: &str, count: usize, found: usize) -> Result<Cost> {
    let text = format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: found}}\ndata:\n  count: is-{{{{ {expression} }}}}\n"
    );
    let folder = folder("ClusterWasmTemplate", json!({"source": {language: text}}), count)?;
    let (cost, printed) = measure::command(folder.witgate("render -f all.yaml"), 0)?;
    ensure!(printed.matches(&format!("is-{found}\n")).count() == count, "`render` finds other objects: {printed:.500}");
    Ok(cost)
}
