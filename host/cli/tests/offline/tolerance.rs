//! What gator runs is run, with a warning. Only what would be judged wrongly or too widely is refused.

use crate::project::{Project, TEMPLATE, constraint, pod};

const MUTATOR: &str = "apiVersion: mutations.gatekeeper.sh/v1\nkind: AssignMetadata\nmetadata: {name: m}\nspec:\n  \
    location: metadata.labels.a\n  parameters: {assign: {value: b}}\n";
const APPLY_TO: &str = "  applyTo: [{groups: [''], versions: [v1], kinds: [Pod]}]\n";

fn with_cel(source: &str) -> String {
    let validations = "validations: [{expression: 'false', message: needs the label}]";
    format!("{TEMPLATE}    code: [{{engine: K8sNativeValidation, source: {{{validations}, {source}}}}}]\n")
}

fn verify(template: &str, case: &str, object: &str) -> crate::project::Ran {
    let test = format!("{{template: t.yaml, constraint: c.yaml, cases: [{{object: o.yaml, {case}}}]}}");
    let suite = format!("apiVersion: test.gatekeeper.sh/v1alpha1\nkind: Suite\ntests: [{test}]\n");
    let project = Project::of(&[&suite]).file("t.yaml", template).file("c.yaml", constraint("c", "", ""));
    project.file("o.yaml", object).run("verify .")
}

#[test]
fn what_changes_no_verdict_runs_with_a_warning_at_its_line() {
    let sound = constraint("c", "", "");
    let with_template = |template: String| format!("{template}---\n{sound}");
    let beside = |more: String| format!("{TEMPLATE}---\n{sound}---\n{more}");
    let ignored = "unknown field, which is ignored";
    for (policies, warning) in [
        (
            with_template(TEMPLATE.replace("      names:", "      enforcementAction: warn\n      names:")),
            format!("all.yaml:7:7: spec.crd.spec.enforcementAction: {ignored}"),
        ),
        (with_template(TEMPLATE.replace("NeedsLabel}", "NeedsLabel, shortName: a}")), format!("shortName: {ignored}")),
        (with_template(TEMPLATE.replace("needslabel}", "needslabel, about: a}")), format!("metadata.about: {ignored}")),
        (with_template(with_cel("auditAnnotations: []")), format!("source.auditAnnotations: {ignored}")),
        (
            with_template(TEMPLATE.replace("type: string,", "type: string, patern: a,")),
            "did you mean \"pattern\"".into(),
        ),
        (with_template(TEMPLATE.replace("type: string,", "type: string, type: string,")), "duplicate key".into()),
        (with_template(with_cel("").replace("Validation", "Validaton")), "code[0].engine".into()),
        (
            format!("{TEMPLATE}---\n{}", sound.replace("[Pod]", "[Pod, pods/exec]")),
            "\"pods/exec\" is not served".into(),
        ),
        (format!("{TEMPLATE}---\n{}", sound.replace("name: c", "name: c, about: a")), format!("about: {ignored}")),
        (format!("{TEMPLATE}---\n{}", sound.replace("{}", "{label: }")), "parameters.label: has no value".into()),
        (beside(format!("{MUTATOR}  description: a\n")), format!("spec.description: {ignored}")),
        (beside(format!("{MUTATOR}{APPLY_TO}  match: {{kinds: [{{kinds: [Pod]}}]}}\n")), "applyTo: is ignored".into()),
    ] {
        let ran = Project::of(&[&policies, &pod("name: web")]).run("test -f all.yaml");
        ran.exits(1).prints("needs the label").warns("warning: all.yaml:").warns(&warning);
    }
}

#[test]
fn what_would_be_judged_wrongly_or_too_widely_is_still_refused() {
    for (resource, reason) in [
        (with_cel("matchConditions: []"), "did you mean \"matchCondition\""),
        (format!("{TEMPLATE}  operations: [DELETE]\n"), "spec.operations: unknown field"),
        (format!("{TEMPLATE}    rego: package other\n"), "duplicate key \"rego\""),
        (TEMPLATE.replace("default:", "defualt:"), "did you mean \"default\""),
        (format!("{MUTATOR}  namespaces: [a]\n"), "spec.namespaces: unknown field"),
        (format!("{MUTATOR}  mach: {{namespaces: [a]}}\n"), "did you mean \"match\""),
        (format!("{MUTATOR}  match: {{team: a}}\n"), "spec.match.team: unknown field"),
        (format!("{MUTATOR}{APPLY_TO}"), "takes no applyTo"),
        (constraint("c", "", "").replace("[Pod]", "['Pod, Job']"), "matches no object"),
    ] {
        Project::of(&[&resource, &pod("name: web")]).run("test -f .").refuses(reason);
    }
}

#[test]
fn a_case_needs_only_a_kind_and_may_describe_itself() {
    let (once, bare) = ("assertions: [{violations: 1}]", "kind: Pod\nmetadata: {name: web}\n");
    verify(TEMPLATE, once, bare).exits(0).warns("o.yaml:1:1: this object has no apiVersion");
    verify(TEMPLATE, once, "metadata: {name: web}\n").exits(1).prints("kind: every Kubernetes object needs one");
    verify(TEMPLATE, &format!("description: a, {once}"), &pod("name: web"))
        .exits(0)
        .warns("description: unknown field");
    verify(TEMPLATE, &format!("message: a, {once}"), &pod("name: web")).refuses("message: unknown field");
    verify(TEMPLATE, "assertions: [{msg: a}]", &pod("name: web")).refuses("msg: unknown field");
}

#[test]
fn a_samples_operation_reaches_the_policy_as_it_is_written() {
    let review = "apiVersion: admission.k8s.io/v1\nkind: AdmissionReview\n\
        request: {operation: create, object: {apiVersion: v1, kind: Pod, metadata: {name: web}}}\n";
    let template = TEMPLATE.replace("input.review.name", "input.review.operation");
    let ran = verify(&template, "assertions: [{message: ^create needs}]", review);
    ran.exits(0).warns("policies are shown \"create\", where a cluster sends CREATE");
}
