//! Policies judged through the engine's own interface.
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use serde_json::{Value, json};
use witgate_cel::Cel;
use witgate_engine_kit::{Change, Claim, Diagnostic, Engine, File, ReviewStep, Source};

fn judge(dialect: &str, spec: &Value, parameters: &Value, request: &Value) -> Result<Vec<String>, Diagnostic> {
    let mut engine = Engine::<Cel>::default();
    let source = Source { files: vec![File { name: "cel".into(), text: spec.to_string() }], dialect: dialect.into() };
    let id = engine.load(source, &parameters.to_string())?;
    engine.set_input(&request.to_string()).unwrap();
    Ok(engine.review(id).unwrap().violations.into_iter().map(|violation| violation.message).collect())
}

fn creation() -> Value {
    json!({
        "operation": "CREATE", "kind": {"kind": "ConfigMap"}, "namespace": "default", "subResource": "", "dryRun": true,
        "object": include_str!("object.json").parse::<Value>().unwrap(), "oldObject": null,
        "namespaceObject": {"metadata": {"name": "default"}},
    })
}

fn messages(spec: Value) -> Vec<String> {
    judge("", &spec, &Value::Null, &creation()).unwrap()
}

#[test]
fn expressions_have_the_outcomes_that_kubernetes_gives_them() {
    let variables: Value = include_str!("variables.json").parse().unwrap();
    let lines = include_str!("expressions.txt").lines().filter(|line| !line.starts_with('#'));
    let wrong = lines.filter_map(|line| line.split_once(' ')).filter_map(|(expected, expression)| {
        let spec = json!({"variables": variables, "validations": [{"expression": expression, "message": "false"}]});
        let judged = judge("", &spec, &Value::Null, &creation());
        let outcome = match judged.as_deref() {
            Ok([]) => "true",
            Ok([message]) if message == "false" => "false",
            Ok([message])
                if expected.strip_prefix("error:").is_some_and(|cause| message.ends_with(&cause.replace('_', " "))) =>
            {
                expected
            }
            Ok(_) => "error",
            Err(_) => "refused",
        };
        (outcome != expected).then(|| format!("{expected} {expression}\n  gave {judged:?}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

/// An API server takes these in new expressions only from 1.35 on, so they are not in the table.
#[test]
fn the_list_extension_is_there() {
    let expressions = [
        "['bb', 'a', 'ccc'].sortBy(s, -size(s)) == ['ccc', 'bb', 'a']",
        "[3, 1, 3].distinct() == [3, 1]",
        "[3, 1].sort() == [1, 3]",
        "[[1], [2]].flatten() == [1, 2]",
        "[1, 2, 3].slice(1, 2) == [2]",
        "lists.range(3) == [0, 1, 2]",
        "object.metadata.finalizers.reverse() == ['x.io/b', 'x.io/a']",
    ];
    let validations = expressions.map(|expression| json!({"expression": expression}));
    assert_eq!(messages(json!({"validations": validations})), [""; 0]);
}

#[test]
fn each_failed_validation_gives_its_best_usable_message() {
    let failing = |message: &str, expression: &str| json!({"expression": " false\n", "message": message, "messageExpression": expression});
    let validations = json!([
        failing("plain", "' keys: ' + object.data.map(k, k).join() + {'z': 1, 'y': 2, 'x': 3}.map(k, k).join()"),
        failing(" plain ", "object.nope"),
        failing("plain", r"'a\nb'"),
        failing("plain", "lists.range(5121).map(i, 'a').join()"),
        failing("", "' '"),
        {"expression": "true"},
    ]);
    assert_eq!(
        messages(json!({"validations": validations})),
        ["keys: abxyz", "plain", "plain", "plain", "failed expression: false"]
    );
}

#[test]
fn an_error_is_a_violation_unless_the_policy_ignores_errors() {
    let validations = json!([{"expression": "variables.v"}, {"expression": "object.data.a"}, {"expression": "object.data.a - 1 > 0"}, {"expression": "false"}]);
    let mut spec = json!({"variables": [{"name": "v", "expression": "object.nope"}], "validations": validations});
    let expected = [
        "expression 'variables.v' resulted in error: composited variable \"v\" fails to evaluate: no such key: nope",
        "expression 'object.data.a' resulted in error: the result is a string, not a bool",
        "expression 'object.data.a - 1 > 0' resulted in error: no such overload",
        "failed expression: false",
    ];
    assert_eq!(messages(spec.clone()), expected);
    spec["failurePolicy"] = json!("Ignore");
    assert_eq!(messages(spec), [expected[1], expected[3]]);
}

#[test]
fn a_false_match_condition_outweighs_a_failing_one() {
    let with = |conditions: [&str; 2], policy: &str| {
        let conditions = conditions.map(|expression| json!({"name": "c", "expression": expression}));
        messages(
            json!({"matchConditions": conditions, "failurePolicy": policy, "validations": [{"expression": "false"}]}),
        )
    };
    assert_eq!(with(["true", "true"], "Fail"), ["failed expression: false"]);
    assert_eq!(
        with(["object.nope", "true"], "Fail"),
        ["expression 'object.nope' resulted in error: no such key: nope"]
    );
    assert!(with(["object.nope", "false"], "Fail").is_empty());
    assert!(with(["object.nope", "true"], "Ignore").is_empty());
}

#[test]
fn parameters_and_deletions_look_as_each_dialect_expects() {
    let deletion = json!({"operation": "DELETE", "object": {"a": 1}, "oldObject": {"a": 1}});
    let constraint = json!({"kind": "K", "spec": {"parameters": {"n": 1}}});
    for (dialect, parameters, expression) in [
        ("", json!({"n": 1}), "params.n == 1 && variables.params == params"),
        (
            "",
            Value::Null,
            "object == null && oldObject.a == 1 && variables.anyObject == oldObject && namespaceObject == null",
        ),
        ("gatekeeper", constraint, "params.kind == 'K' && variables.params.n == 1"),
        ("gatekeeper", json!({"kind": "K"}), "variables.params == null"),
    ] {
        let spec = json!({"validations": [{"expression": expression}]});
        assert_eq!(judge(dialect, &spec, &parameters, &deletion).unwrap(), [""; 0]);
    }
}

#[test]
fn only_gatekeeper_leaves_a_namespaces_name_out_of_the_request() {
    let object = json!({"metadata": {"name": "vault"}});
    let spec =
        json!({"validations": [{"expression": "false", "messageExpression": "request.?namespace.orValue('none')"}]});
    for (dialect, group, expected) in [("", "", "vault"), ("gatekeeper", "", "none"), ("", "example.com", "none")] {
        let request = json!({"operation": "CREATE", "kind": {"group": group, "kind": "Namespace"}, "object": object});
        assert_eq!(judge(dialect, &spec, &Value::Null, &request).unwrap(), [expected]);
    }
}

#[test]
fn what_loads_and_cannot_do_what_it_says_gets_a_warning() {
    let maybe = json!([{"name": "maybe", "expression": "object.?spec"}]);
    for (validations, expected) in [
        (json!([]), "validations: a policy needs at least one validation"),
        (
            json!([{"expression": "true", "messageExpression": "size('a')"}]),
            "validations[0].messageExpression: is never used",
        ),
        (
            json!([{"expression": "quantity('2') != quantity('1').add(1)"}]),
            "validations[0].expression: as in Kubernetes, no quantity",
        ),
        (json!([{"expression": "has(variables.maybe.a)"}]), "validations[0].expression: as in Kubernetes, a variable"),
        (json!([{"expression": "has(variables.maybe.orValue({}).a) && quantity('1').add(1) == quantity('2')"}]), ""),
    ] {
        let mut engine = Engine::<Cel>::default();
        let text = json!({"variables": maybe, "validations": validations}).to_string();
        let id =
            engine.load(Source { files: vec![File { name: "cel".into(), text }], dialect: "gatekeeper".into() }, "{}");
        let warnings = engine.analyze(id.unwrap()).warnings;
        let found: String = warnings.iter().map(|warning| format!("{}: {}", warning.file, warning.message)).collect();
        assert!(found.starts_with(expected) && found.is_empty() == expected.is_empty(), "{found}");
    }
}

#[test]
fn a_constraint_template_has_no_authorizer() {
    let spec = json!({"validations": [{"expression": "authorizer.requestResource.check('get').allowed()"}]});
    let refusal = judge("gatekeeper", &spec, &json!({}), &creation()).unwrap_err();
    assert_eq!(refusal.message, "as in Gatekeeper, a ConstraintTemplate has no authorizer");
}

#[test]
fn a_refusal_names_the_expression_and_the_place_in_it() {
    let validation = |expression: &str| json!({"validations": [{"expression": "true"}, {"expression": expression}]});
    let variable = |name: &str, expression: &str| json!({"variables": [{"name": name, "expression": expression}]});
    for (spec, expected) in [
        (validation("true &&\n  objet.a"), "validations[1].expression:2:3: undeclared reference to 'objet'"),
        (validation("true &&\n )"), "validations[1].expression:2:2: "),
        (
            json!({"validations": [{"expression": "true", "messageExpression": "authorizer.path('/').check('').reason()"}]}),
            "validations[0].messageExpression:0:0: as in Kubernetes, a message cannot use authorizer",
        ),
        (validation(r"'é'.matches('\\pX')"), "validations[1].expression:1:5: invalid regular expression"),
        (validation(&format!("1{}", " + 1".repeat(300))), "the limit of 250 levels"),
        (validation("{0.5: true}[0.5]"), "validations[1].expression:0:0: a map's key must be"),
        (validation("true ? has(object.?data.a) : false"), "so use hasValue()"),
        (validation(&"(".repeat(10_000)), "limit"),
        (
            json!({"validations": [{"expression": "true", "messageExpression": "x"}]}),
            "validations[0].messageExpression:1:1",
        ),
        (json!({"matchConditions": [{"name": "a", "expression": "x"}]}), "matchConditions[0].expression:1:1"),
        (variable("a", "variables.a"), "variables[0].expression:1:1: no variable named a is defined above"),
        (variable("anyObject", "1"), "variables[0].name:0:0: the name \"anyObject\" is reserved"),
        (
            json!({"claims": [{"expression": "authorizer.path('/').check('').reason()"}]}),
            "a claim cannot read authorizer",
        ),
        (json!({"failurePolicy": "Open"}), "unknown variant `Open`"),
        (json!({}), "at least one validation"),
    ] {
        let Diagnostic { file, line, column, message } = judge("", &spec, &Value::Null, &creation()).unwrap_err();
        let refusal = format!("{file}:{line}:{column}: {message}");
        assert!(refusal.contains(expected), "{refusal}");
    }
}

mod cases {
    use std::{fs, path::PathBuf};

    use super::*;

    #[test]
    #[ignore = "needs WITGATE_CASES"]
    fn the_library_gives_gatekeepers_messages() {
        let cases = PathBuf::from(std::env::var_os("WITGATE_CASES").expect("WITGATE_CASES is set"));
        let expected = fs::read_to_string(cases.join("library-messages.jsonl")).unwrap();
        let expected: Vec<Value> = expected.lines().map(|line| line.parse().unwrap()).collect();
        let mut count = 0;
        for (at, line) in expected.iter().enumerate().filter(|(_, line)| line["cel"].is_array()) {
            let folder = cases.join("gatekeeper-library").join(line["suite"].as_str().unwrap());
            let read = |name: &Value| {
                let text = fs::read_to_string(folder.join(name.as_str().unwrap())).unwrap();
                let options = witgate_yaml::Options { last_key_wins: true, ..Default::default() };
                witgate_yaml::parse_with(&text, options).unwrap().remove(0).value
            };
            // Names repeat, so a case is found by its position in the suite.
            let position = expected[..at].iter().filter(|earlier| earlier["suite"] == line["suite"]).count();
            let suite = read(&json!("suite.yaml"));
            let tests = suite["tests"].as_array().unwrap().iter();
            let mut all = tests.flat_map(|test| test["cases"].as_array().unwrap().iter().map(move |case| (test, case)));
            let (test, case) = all.nth(position).unwrap();
            assert_eq!(case["name"], line["case"]);

            let template = read(&test["template"]);
            let mut code = template["spec"]["targets"][0]["code"].as_array().unwrap().iter();
            let spec = &code.find(|code| code["engine"] == "K8sNativeValidation").unwrap()["source"];
            let object = read(&case["object"]);
            let request =
                if object["kind"] == "AdmissionReview" { object["request"].clone() } else { json!({"object": object}) };
            let mut messages = judge("gatekeeper", spec, &read(&test["constraint"]), &request).unwrap();
            messages.sort();
            assert_eq!(json!(messages), line["cel"], "{line}");
            count += 1;
        }
        assert!(count > 50, "only {count} cases have CEL");
    }
}

#[test]
fn a_source_saved_on_windows_gives_the_same_verdict() {
    let spec = |text: &str| json!({"validations": [{"expression": text}, {"expression": "false", "messageExpression": text.replace("== ''", "")}]});
    let clean = "// note\nstring(size('''a\nb''')) == ''";
    assert_eq!(messages(spec(&format!("\u{feff}{}", clean.replace('\n', "\r\n")))), messages(spec(clean)));
    assert_eq!(messages(spec(clean))[1], "3");
}

mod fuzz {
    use super::*;

    const PIECES: &str = r#"( ) [ ] { } . , : ? .? [? ! - + * / % == < && || ·in· ' " ''' r' b' \ \u \x 0 1u -1 1.5 1e308 9223372036854775807 -9223372036854775808 null true '' 'é' [] {} x object variables. has( dyn( int( string( .all(x, .map(x, .size() .substring( .format([ %s %.3f %e Ki m h ·"#;

    #[test]
    fn an_expression_is_judged_or_refused() {
        let variables: Value = include_str!("variables.json").parse().unwrap();
        let lines = include_str!("expressions.txt").lines().filter(|line| !line.starts_with('#'));
        // The sandbox alone bounds how long a list it is asked to make.
        let samples: Vec<_> = lines
            .filter_map(|line| Some(line.split_once(' ')?.1))
            .filter(|text| !text.contains("lists.range"))
            .collect();
        witgate_fuzz::run(
            "CEL",
            2_000,
            |random| random.edited(&samples, PIECES),
            |text: &String| {
                let spec = json!({"variables": variables, "validations": [{"expression": text}]});
                let judged = judge("", &spec, &Value::Null, &creation());
                assert!(
                    judged.as_ref().is_ok_and(|messages| messages.len() <= 1)
                        || judged.as_ref().is_err_and(|why| !why.message.is_empty())
                );
                judged.is_ok()
            },
        );
    }
}

/// The keys that this expression claims, or why it is refused or fails.
fn claimed(expression: &str) -> Result<Vec<Claim>, String> {
    let variables = json!([
        {"name": "hosts", "expression": "object.hosts"},
        {"name": "user", "expression": "request.userInfo.username"},
        {"name": "owner", "expression": "variables.user"},
    ]);
    let claims = json!([{"expression": expression, "noun": "host"}]);
    let spec = json!({"variables": variables, "claims": claims, "failurePolicy": "Ignore"});
    let source = Source { files: vec![File { name: "cel".into(), text: spec.to_string() }], dialect: String::new() };
    let mut engine = Engine::<Cel>::default();
    let id = engine.load(source, r#"{"team": "t"}"#).map_err(|refusal| format!("refused: {}", refusal.message))?;
    engine.set_input(r#"{"object": {"hosts": ["a", "b"], "number": 1}}"#).unwrap();
    assert!(engine.analyze(id).claims && engine.review(id).unwrap().violations.is_empty());
    engine.claims(id)
}

#[test]
fn a_claim_is_a_string_a_map_or_a_list_of_those() {
    let host = |key| Claim { noun: Some("host".into()), ..Claim::of_key(key) };
    assert_eq!(claimed("object.hosts[0]"), Ok(vec![host("a")]));
    assert_eq!(claimed("variables.hosts"), Ok(vec![host("a"), host("b")]));
    assert_eq!(claimed("[]"), Ok(Vec::new()));
    let whole = Claim { shared_by: Some("t".into()), noun: Some("name".into()), ..Claim::of_key("k") };
    let mixed = "['a', {'key': 'k', 'parent': null, 'sharedBy': params.team, 'noun': 'name'}]";
    assert_eq!(claimed(mixed), Ok(vec![host("a"), whole]));
}

#[test]
fn a_faulty_claim_is_refused_or_fails_whatever_the_failure_policy() {
    for (expression, expected) in [
        ("1", "refused: must evaluate to a string, a map or a list of those but got int"),
        ("[true]", "but got bool"),
        ("oldObject.hosts", "refused: a claim cannot read oldObject"),
        ("variables.owner", "refused: a claim cannot read request"),
        ("object.absent", "resulted in error: no such key: absent"),
        ("object.number", "resulted in error: it must evaluate to a string"),
        ("{'key': 'a', 'owner': 'b'}", "a claim has no field `owner`"),
        ("{'key': object.number}", "a claim's `key` must be a string, got int"),
    ] {
        let error = claimed(expression).expect_err(expression);
        assert!(error.contains(expected), "{expression}: {error}");
    }
}

/// An engine with a policy of these mutations, and a request for a Pod whose `spec` is long enough to be left unread.
fn mutator(mut spec: Value, mutations: &[&str]) -> Result<(Engine<Cel>, u32), Diagnostic> {
    let mutation = |expression: &&str| match expression.contains("JSONPatch{") {
        true => json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}}),
        false => json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}),
    };
    spec["mutations"] = mutations.iter().map(mutation).collect();
    let mut engine = Engine::<Cel>::default();
    let id = engine.load(
        Source { files: vec![File { name: "cel".into(), text: spec.to_string() }], dialect: String::new() },
        "{}",
    )?;
    engine.set_draft(&json!({"operation": "CREATE", "object": pod(), "oldObject": null}).to_string()).unwrap();
    Ok((engine, id))
}

fn pod() -> Value {
    let env = json!([{"name": "E", "value": "1"}, {"name": "E", "value": "x".repeat(300)}]);
    let containers = json!([{"name": "a", "image": "a:1", "env": env}, {"name": "b", "image": "b:1"}]);
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": containers}})
}

fn patch_of(engine: &Engine<Cel>, id: u32) -> Result<json_patch::Patch, String> {
    let ReviewStep::Done(verdict) = engine.mutate(id, Vec::new(), Vec::new())? else { panic!("it asked") };
    Ok(serde_json::from_str(verdict.patch.as_deref().unwrap_or("[]")).unwrap())
}

fn mutated(spec: Value, mutations: &[&str]) -> Result<Value, String> {
    let ((engine, id), mut object) = (mutator(spec, mutations).unwrap(), pod());
    json_patch::patch(&mut object, &patch_of(&engine, id)?).unwrap();
    Ok(object)
}

fn with_containers(fields: &[&str]) -> String {
    let containers: Vec<_> = fields.iter().map(|fields| format!("Object.spec.containers{{{fields}}}")).collect();
    format!("Object{{spec: Object.spec{{containers: [{}]}}}}", containers.join(", "))
}

#[test]
fn a_keyed_list_is_merged_in_the_api_servers_order() {
    for (given, expected) in [("n", "abn"), ("nb", "anb"), ("ba", "ba"), ("anb", "anb"), ("bna", "bna"), ("", "ab")] {
        let fields: Vec<_> = given.chars().map(|name| format!("name: '{name}', workingDir: '/'")).collect();
        let object =
            mutated(json!({}), &[&with_containers(&Vec::from_iter(fields.iter().map(String::as_str)))]).unwrap();
        let containers = object["spec"]["containers"].as_array().unwrap();
        assert_eq!(String::from_iter(containers.iter().map(|one| one["name"].as_str().unwrap())), expected);
        for container in containers {
            let name = container["name"].as_str().unwrap();
            assert_eq!(
                (container["workingDir"] == "/", container["image"].is_null()),
                (given.contains(name), name == "n")
            );
        }
    }
    let once = mutated(json!({}), &[&with_containers(&["name: 'a', env: [{'name': 'E', 'value': '2'}]"])]).unwrap();
    assert_eq!(once["spec"]["containers"][0]["env"], json!([{"name": "E", "value": "2"}]));
}

#[test]
fn a_constant_configuration_is_checked_against_each_kind_and_merged_with_each_object() {
    let (mut engine, id) = mutator(json!({}), &["Object{spec: Object.spec{hostname: 'a'}}"]).unwrap();
    let mut patch_for = |kind: &str, spec: Value| {
        let object = json!({"apiVersion": "v1", "kind": kind, "spec": spec});
        engine.set_draft(&json!({"operation": "CREATE", "object": object}).to_string()).unwrap();
        patch_of(&engine, id).map(|patch| json!(patch))
    };
    for _ in 0..2 {
        assert_eq!(
            patch_for("Pod", json!({})).unwrap()[0],
            json!({"op": "add", "path": "/spec/hostname", "value": "a"})
        );
        assert_eq!(patch_for("Pod", json!({"hostname": "a"})).unwrap(), json!([]));
        assert!(patch_for("Service", json!({})).unwrap_err().contains(".spec.hostname: unknown field"));
    }
}

#[test]
fn a_quantity_gets_its_usual_form_although_its_container_has_moved() {
    let moved = with_containers(&["name: 'n'", "name: 'a', resources: {'requests': {'cpu': '0.5'}}"]);
    let read = with_containers(&["name: 'a', workingDir: object.spec.containers[1].resources.requests.cpu"]);
    assert_eq!(mutated(json!({}), &[&moved, &read]).unwrap()["spec"]["containers"][1]["workingDir"], "500m");
}

#[test]
fn a_mutation_sees_the_defaults_of_those_before_it_and_the_object_gets_no_others() {
    let seeing = "Object{metadata: Object.metadata{labels: {'seen': object.spec.containers[2].imagePullPolicy}}}";
    let object = mutated(json!({}), &[&with_containers(&["name: 'n', image: 'n'"]), seeing]).unwrap();
    assert_eq!(object["metadata"]["labels"], json!({"seen": "Always"}));
    assert_eq!(
        [&object["spec"]["containers"][1], &object["spec"]["dnsPolicy"]],
        [&pod()["spec"]["containers"][1], &Value::Null]
    );
}

#[test]
fn a_mutation_that_fails_is_dropped_alone_under_ignore() {
    let label = |name: &str| format!("Object{{metadata: Object.metadata{{labels: {{'{name}': 'x'}}}}}}");
    for (failing, cause) in [
        ("Object{spec: Object.spec{tolerations: []}}", ".spec.tolerations: is atomic"),
        ("Object{spec: Object.spec{hostnames: 'a'}}", ".spec.hostnames: unknown field"),
        ("Object{spec: Object.spec{hostname: null}}", ".spec.hostname: null cannot be applied"),
        ("Object{spec: Object.other{}}", "must be named Object.spec"),
        ("Object{spec: object.absent}", "no such key: absent"),
        (&with_containers(&["name: 'a'", "name: 'a'"]), ".spec.containers[1]: has the key of an earlier item"),
        (
            "[JSONPatch{op: 'add', path: '/spec/hostname', value: 'a'}, JSONPatch{op: 'add', path: '/a/b'}]",
            "has no /a/b",
        ),
    ] {
        let mutations = [&label("before"), failing, &label("after")];
        let error = mutated(json!({}), &mutations).unwrap_err();
        assert!(error.starts_with("mutations[1]: ") && error.contains(cause), "{error}");
        let object = mutated(json!({"failurePolicy": "Ignore"}), &mutations).unwrap();
        assert_eq!(
            [&object["metadata"]["labels"], &object["spec"]],
            [&json!({"before": "x", "after": "x"}), &pod()["spec"]]
        );
    }
    let unknown = mutated(json!({"failurePolicy": "Ignore"}), &["[JSONPatch{op: 'add', path: '/spec/a', value: 1}]"]);
    assert_eq!(unknown.unwrap_err(), "mutations[0]: .spec.a: unknown field");
    let skipped = json!({"matchConditions": [{"name": "never", "expression": "false"}]});
    assert_eq!(mutated(skipped, &[&label("a")]).unwrap(), pod());
}

#[test]
fn a_mutation_of_the_wrong_type_is_refused() {
    for (expression, cause) in [
        ("Object.spec{}", "must evaluate to Object but got Object.spec"),
        ("{'a': 1}", "must evaluate to Object but got map"),
        ("Other{}", "undeclared reference to 'Other'"),
        ("JSONPatch{}", "must evaluate to a list of JSONPatch but got JSONPatch"),
        ("[JSONPatch{op: 1}]", "must be strings"),
        ("[JSONPatch{values: 1}]", "has no field values"),
    ] {
        let refusal = mutator(json!({}), &[expression]).err().unwrap();
        assert!(refusal.file.starts_with("mutations[0].") && refusal.message.contains(cause), "{refusal:?}");
    }
}

#[test]
fn a_draft_follows_changes_and_fails_if_a_part_that_is_read_cannot_be() {
    let copying = "[JSONPatch{op: 'add', path: '/metadata/labels', value: {jsonpatch.escapeKey('a/b'): object.spec.containers.map(c, c.name).join()}}]";
    let (mut engine, id) = mutator(json!({}), &[copying]).unwrap();
    let change = |path: &str, had_value, value: Option<&str>| Change {
        path: path.into(),
        had_value,
        value: value.map(Into::into),
    };
    let changes = [
        change("/spec/containers/1", false, Some(r#"{"name": "n"}"#)),
        change("/spec/containers/0", true, None),
        change("/spec/containers/1/name", true, Some(r#""z""#)),
    ];
    engine.patch_draft(&changes).unwrap();
    assert_eq!(json!(patch_of(&engine, id).unwrap())[0]["value"], json!({"a~1b": "nz"}));

    let deep = format!("{}{}", "[".repeat(200), "]".repeat(200));
    engine.set_draft(&format!(r#"{{"object": {{"spec": {deep}}}}}"#)).unwrap();
    assert!(patch_of(&engine, id).unwrap_err().starts_with("the input cannot be read"));
}
