//! `witgate verify` on Rego's unit tests, beside `opa test`.

use anyhow::{Result, ensure};

use crate::kit::{Cost, Folder, Report, measure, setting};

/// How many times as much CPU time `opa test` must take.
const TARGET: f64 = 2.0;
const TESTS_OF_A_POLICY: usize = 20;

const LIBRARY: &str = r#"package lib.pods

containers contains container if {
	some list in ["containers", "initContainers"]
	some container in input.review.object.spec[list]
}
"#;

const POLICY: &str = r#"package NAME

import data.lib.pods

violation contains {"msg": sprintf("%s comes from an unknown registry", [container.name])} if {
	some container in pods.containers
	not strings.any_prefix_match(container.image, data.registries)
}

violation contains {"msg": sprintf("%s needs more than %v", [container.name, input.parameters.memory])} if {
	some container in pods.containers
	units.parse_bytes(container.resources.limits.memory) > units.parse_bytes(input.parameters.memory)
}
"#;

const TEST: &str = r#"
test_NUMBER if {
	pod := {"spec": {"containers": [
		{"name": "app", "image": "registry.example.com/app:NUMBER", "resources": {"limits": {"memory": "2Gi"}}},
		{"name": "proxy", "image": "example.org/proxy:NUMBER"},
	]}}
	results := violation with input as {"review": {"object": pod}, "parameters": {"memory": "1Gi"}}
	count(results) == 2
}
"#;

pub(crate) fn run(report: &mut Report) -> Result<()> {
    let count = setting("TESTED_POLICIES", 20);
    compare(report, 1, "")?;
    let (small, large) = (compare(report, count, "")?, compare(report, 10 * count, "")?);
    report.tenfold("Rego tests", small, large);
    compare(report, count, " --coverage").map(drop)
}

fn compare(report: &mut Report, policies: usize, flags: &str) -> Result<Cost> {
    let folder = Folder::new()?;
    folder.write("lib/pods.rego", LIBRARY)?;
    folder.write("data.json", r#"{"registries": ["registry.example.com/"]}"#)?;
    let tests: String = (0..TESTS_OF_A_POLICY).map(|number| TEST.replace("NUMBER", &number.to_string())).collect();
    for name in (0..policies).map(|number| format!("policy{number}")) {
        folder.write(&format!("{name}/src.rego"), POLICY.replace("NAME", &name))?;
        folder.write(&format!("{name}/src_test.rego"), format!("package {name}\n{tests}"))?;
    }
    let count = policies * TESTS_OF_A_POLICY;
    let (cost, ours) = measure::command(folder.witgate(&format!("verify .{flags}")), 0)?;
    let (opa_cost, theirs) = measure::command(folder.command("opa", &format!("test .{flags}")), 0)?;
    ensure!(ours.contains(&format!("Rego tests: {count} passed\n")), "witgate printed {ours}");
    ensure!(!flags.is_empty() || theirs.contains(&format!("PASS: {count}/{count}")), "opa printed {theirs}");
    let job = format!("`verify{flags}`, {count} Rego tests");
    let ratio = report.row(&job, cost, format_args!("`opa test{flags}`"), opa_cost);
    report.require(ratio >= TARGET, format_args!("{job}: the target is {TARGET} times as fast as OPA"));
    Ok(cost)
}
