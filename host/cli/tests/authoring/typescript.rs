//! The TypeScript SDK and its build, with the real tools. `projects` takes the scaffolds to a cluster.

use std::{fs, path::Path};

use serde_json::json;
use witgate_tests::repository;

use crate::shell::{bash, console};

const START: &str = "$ witgate new acts --typescript && cd acts && npm install --ignore-scripts";

/// Writes `NAME.yaml`, an object for which `typescript-sdk/tests/app.ts` does what the name says.
fn write_acts(dir: &Path, names: &[&str]) {
    for name in names {
        let spec = json!({"ids": [9_007_199_254_740_993_u64, 1], "kept": u64::MAX, "a/b": true});
        let act = json!({"apiVersion": "example.com/v1", "kind": "Act", "metadata": {"name": name}, "spec": spec});
        fs::write(dir.join(format!("{name}.yaml")), act.to_string()).unwrap();
    }
}

/// One test, since each build and each compilation takes seconds.
#[tokio::test]
async fn the_sdk_passes_its_unit_tests_and_keeps_the_contract_in_the_sandbox_and_under_wasmtime() {
    let home = tempfile::tempdir().unwrap();
    let (project, tests) = (home.path().join("acts"), repository().join("typescript-sdk/tests"));
    let copy =
        format!("cp -r '{}' witgate/typescript-sdk && cp witgate/typescript-sdk/tests/app.ts .", tests.display());
    console(bash(home.path(), None), &format!("{START}\n$ {copy}\n$ witgate build")).await;
    write_acts(&project, &["units", "throws", "awaits", "looks-up", "oversteps", "edits", "logs", "draws"]);
    write_acts(&project, &["spins", "grows", "recurses", "floods"]);
    let app = fs::read_to_string(tests.join("app.ts")).unwrap();
    let line = app.lines().position(|line| line.ends_with("The test looks for this line.")).unwrap() + 1;
    let seed = witgate_fuzz::seed() as u32;

    let commands = format!(
        r#"$ sed -i 's/parameters: {{}}/parameters: {{seed: {seed}}}/' policy.yaml
        $ act() {{ witgate test -f policy.yaml -f "$1.yaml" "${{@:2}}" < /dev/null; }}
        $ act units --limit call-time=1m --limit request-time=5m # exits with 1
        …passed: any edit becomes a patch…
        $ act draws && act draws # exits with 1
        $ act throws # exits with 1
        …TypeError: cannot read property 'field' of undefined (app.ts:{line})…
        $ act awaits # exits with 1
        …cannot use async functions…(app.ts:…
        $ echo '{{apiVersion: v1, kind: ConfigMap, metadata: {{name: settings}}, data: {{message: found}}}}' > map.yaml
        $ act looks-up # exits with 1
        …"absent"…
        $ act looks-up -f map.yaml # exits with 1
        …"found"…
        $ act oversteps # exits with 1
        …Secret of v1 is not among the `reads`…
        $ act logs -v # exits with 1
        …é😀 {{"count":1}} [2]
        $ act spins --limit call-time=200ms # exits with 1
        …exceeded the call-time limit…
        $ act grows --limit memory=32Mi # exits with 1
        …exceeded the memory limit…
        $ act recurses # exits with 1
        …stack…
        $ act floods # exits with 1
        …exceeded the log limit…
        $ for name in a b; do echo "--- {{apiVersion: example.com/v1, kind: Act, metadata: {{name: $name, labels: {{alias: x}}}}}}"; done | sed 's/- /-\n/' > twins.yaml
        $ act twins # exits with 1
        …alias…
        $ for name in throws looks-up logs edits; do echo ---; cat $name.yaml; echo; done > several.yaml
        $ wasmtime run acts.wasm -o json --fixture "$(cat map.yaml)" < several.yaml # exits with 1"#
    );
    let outputs = console(bash(&project, None), &commands).await;
    assert!(!outputs[2].contains("FAILED"), "{}", outputs[2]);
}
