//! The page on built components, with the real `wasmtime`.

use std::fs;

use witgate_tests::{repository, steps};

use crate::shell::{bash, console, follow};

#[tokio::test]
async fn every_command_of_the_page_does_what_it_shows() {
    let home = tempfile::tempdir().unwrap();
    let steps = steps(&fs::read_to_string(repository().join("docs/authors/components.md")).unwrap());
    follow(bash(home.path(), None), &steps).await;
}

#[tokio::test]
async fn rego_that_is_called_without_its_inventory_fails_and_does_not_allow() {
    let home = tempfile::tempdir().unwrap();
    let rego = "package p\nviolation contains {\"msg\": name} if data.inventory.cluster.v1.Namespace[name]";
    fs::write(home.path().join("p.rego"), rego).unwrap();
    let commands = r#"$ witgate build p.rego
        $ wasmtime run --invoke 'review("{}", "{}", [])' p.wasm
        err("it reads data.inventory…"#;
    console(bash(home.path(), None), commands).await;
}

/// The real tool takes long, so a script stands in for it and shows what it is asked.
#[tokio::test]
async fn a_python_project_is_built_for_the_world_that_it_implements() {
    let home = tempfile::tempdir().unwrap();
    let commands = r#"$ witgate new budget --python --template && witgate new tags --python
        $ PATH=$(dirname "$(command -v witgate)") witgate build tags # exits with 1
        …run `pip install componentize-py`
        $ printf '#!/bin/sh\necho "$@" >&2; exit 1' > componentize-py && chmod +x componentize-py && PATH=$PWD:$PATH
        $ witgate build budget # exits with 1
        --wit-path wit --world template componentize app …
        $ witgate build tags/app.py # exits with 1
        --wit-path wit --world policy componentize app …"#;
    console(bash(home.path(), None), commands).await;
}
