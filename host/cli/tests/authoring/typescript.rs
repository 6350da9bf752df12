//! The TypeScript SDK and its build, with the real tools. `projects` takes the scaffolds to a cluster.

use std::{fs, path::Path};

use serde_json::{Value, json};
use witgate_tests::repository;

use crate::shell::{bash, console};

/// Defines `act NAME`, which tests an object for which `typescript-sdk/tests/app.ts` does what the name says.
const ACT: &str = r#"$ object() { echo "{\"apiVersion\": \"example.com/v1\", \"kind\": \"Act\", \"metadata\": {\"name\": \"$1\"$2}$3}"; }
    $ act() { object "$1" | witgate test -f policy.yaml "${@:2}"; }"#;

/// One test, since each build and each compilation takes seconds.
#[tokio::test]
async fn the_sdk_passes_its_unit_tests_and_keeps_the_contract_in_the_sandbox_and_under_wasmtime() {
    let home = tempfile::tempdir().unwrap();
    let build = format!(
        "$ witgate new acts --typescript && cd acts && npm install --ignore-scripts
        $ cp -r '{}' witgate/typescript-sdk && cp witgate/typescript-sdk/tests/app.ts .
        $ sed -i 's/WasmPolicy/Cluster&/; s/parameters: {{}}/parameters: {{seed: {}}}/' policy.yaml
        $ witgate build",
        repository().join("typescript-sdk/tests").display(),
        witgate_fuzz::seed() as u32,
    );
    console(bash(home.path(), None), &build).await;
    let project = home.path().join("acts");

    let units = "$ act units --limit call-time=1m --limit request-time=5m # exits with 1
        …passed: any edit becomes a patch…";
    let results = run(&project, units).await;
    assert!(!results.contains("FAILED"), "{results}");
    failures_and_breaches_never_allow(&project).await;
    lookups_and_claims_are_answered(&project).await;
    randomness_follows_the_request_and_the_clock_the_call(&project).await;
    wasmtime_runs_several_objects_on_one_instance(&project).await;
}

/// Gives what the last command printed.
async fn run(project: &Path, commands: &str) -> String {
    console(bash(project, None), &format!("{ACT}\n{commands}")).await.pop().unwrap()
}

async fn failures_and_breaches_never_allow(project: &Path) {
    let app = fs::read_to_string(project.join("app.ts")).unwrap();
    let line = app.lines().position(|line| line.ends_with("The test looks for this line.")).unwrap() + 1;
    let commands = format!(
        "$ act nothing
        $ act throws # exits with 1
        …TypeError: cannot read property 'field' of undefined (app.ts:{line})…
        $ act awaits # exits with 1
        …cannot use async functions…(app.ts:…
        $ act spins --limit call-time=200ms # exits with 1
        …exceeded the call-time limit…
        $ act grows --limit memory=32Mi # exits with 1
        …exceeded the memory limit…
        $ act recurses # exits with 1
        …exceeded the stack limit…
        $ act floods # exits with 1
        …exceeded the log limit…"
    );
    run(project, &commands).await;
}

async fn lookups_and_claims_are_answered(project: &Path) {
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"message": "found"}});
    let image = json!({
        "apiVersion": "fixtures.witgate.dev/v1", "kind": "Image",
        "metadata": {"name": format!("example.com/app:1@sha256:{:064}", 1)},
        "config": {"os": "linux"}, "signatures": [{"publicKey": "theirs"}, {"publicKey": "ours"}],
    });
    fs::write(project.join("fixtures.json"), json!([map, image]).to_string()).unwrap();
    let commands = r#"$ act looks-up # exits with 1
        …"absent"…
        $ act looks-up -f fixtures.json # exits with 1
        …"found"…
        $ act oversteps # exits with 1
        …Secret of v1 is not among the `reads`…
        $ act verifies -f fixtures.json # exits with 1
        …"linux, signed by ours"…
        $ for name in a b; do object $name ', "labels": {"alias": "x"}'; done | witgate test -f policy.yaml # exits with 1
        …alias…
        $ act logs -v # exits with 1
        …é😀 {"count":1} [2]"#;
    run(project, commands).await;
}

async fn randomness_follows_the_request_and_the_clock_the_call(project: &Path) {
    let commands = r#"$ review() { echo "{\"apiVersion\": \"admission.k8s.io/v1\", \"kind\": \"AdmissionReview\", \"request\": {\"uid\": \"$1\", \"operation\": \"CREATE\", \"name\": \"draws\", \"namespace\": \"default\", \"kind\": {\"group\": \"example.com\", \"version\": \"v1\", \"kind\": \"Act\"}, \"object\": $(object draws)}}"; }
        $ for uid in a a b; do review $uid | witgate test -f policy.yaml; done # exits with 1"#;
    let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as f64;
    let output = run(project, commands).await;
    let numbers = |line: &str| Vec::from_iter(line.split([' ', '"']).filter_map(|word| word.parse::<f64>().ok()));
    let drawn: Vec<_> = output.lines().map(numbers).filter(|numbers| numbers.len() == 3).collect();
    let [one, again, other] = &drawn[..] else { panic!("{output}") };
    assert!(one[0] != one[1] && one[..2] == again[..2] && one[0] != other[0], "{output}");
    assert!((0.0..1.0).contains(&one[0]) && one[2] >= start, "{output}");
}

async fn wasmtime_runs_several_objects_on_one_instance(project: &Path) {
    let commands = r#"$ for name in awaits looks-up logs; do object $name; done > acts.json
        $ object edits '' ', "spec": {"ids": [9007199254740993, 1], "kept": 9007199254740995, "a/b": 1}' >> acts.json
        $ wasmtime run acts.wasm -o json --fixture "$(cat fixtures.json)" < acts.json 2> log # exits with 1"#;
    let results: Value = run(project, commands).await.parse().unwrap();
    assert!(results[0]["failure"].to_string().contains("cannot use async functions"), "{results}");
    assert!(results[1]["violations"].to_string().contains("found"), "{results}");
    assert!(results[2]["violations"].to_string().contains("half of \u{fffd}"), "{results}");
    let edited = json!({"ids": [1, 9_007_199_254_740_993_u64], "kept": 9_007_199_254_740_995_u64});
    assert_eq!(results[3]["patched"]["spec"], edited, "{results}");
    assert!(fs::read_to_string(project.join("log")).unwrap().contains("é😀"));
}

#[tokio::test]
async fn a_build_says_what_is_missing_or_wrong_and_holds_no_path_of_the_machine() {
    let home = tempfile::TempDir::with_prefix("private place").unwrap();
    let commands = r#"$ witgate new tags --typescript && cd tags && cp app.ts good
        $ PATH=$(dirname "$(command -v witgate)") witgate build # exits with 1
        error: building a TypeScript guest needs Node.js…
        $ witgate build # exits with 1
        error: the package componentize-qjs is not installed; run `npm install` in …tags
        $ npm install --ignore-scripts
        $ with() { { echo "$1"; cat good; } > app.ts; witgate build app.ts; }
        $ with 'let = ;' # exits with 1
        …app.ts:1:…
        $ with 'export const count: number = "one";' # exits with 1
        app.ts(1,14): error …'string' is not assignable to type 'number'…
        $ with 'export function claims(): number[] { return [1]; }' # exits with 1
        …'number' is not assignable to type 'Claim'…
        $ with 'export function render() { return []; }' # exits with 1
        error: app.ts must export either…
        $ with 'JSON.parse("{");' # exits with 1
        error: the top level of the code failed: …
        …at app.ts:1
        $ mkdir -p '../deep/private place' && cd "$_" && echo 'exports.word = "from-elsewhere";' > index.js
        $ echo 'export const word: string;' > index.d.ts && ln -s "$PWD" "$OLDPWD/node_modules/linked" && cd -
        $ with 'import { word } from "linked"; export function claims() { return [word]; }'
        $ grep -c from-elsewhere tags.wasm
        $ grep -cF -e 'private place' -e typescript-sdk -e "${TMPDIR:-/tmp}/" tags.wasm # exits with 1
        $ rm -r witgate && witgate build # exits with 1
        …lacks witgate/typescript-sdk/build.mjs…"#;
    console(bash(home.path(), None), commands).await;
}
