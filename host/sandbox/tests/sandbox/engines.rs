//! Warm instances of the embedded engines.

use witgate_embedded::ENGINES;
use witgate_limits::Limit;
use witgate_sandbox::{CallError, EngineImage, EngineInstance, File, RenderStep, Source};

use crate::{breached, call, component, sandbox};

fn jinja(settings: &[&str], memory: Limit) -> EngineInstance {
    let image = ENGINES.iter().find(|image| image.name == "jinja").unwrap();
    sandbox(settings).engine(image).unwrap().instantiate(memory).unwrap()
}

fn render(engine: &mut EngineInstance, text: &str, subject: &str) -> Result<RenderStep, CallError> {
    let source = Source { files: vec![File { name: "template".into(), text: text.into() }], dialect: String::new() };
    let program = engine.load(&mut call(), &source, "{}")?.unwrap();
    engine.set_input(&mut call(), subject)?;
    engine.render(&mut call(), program.id, &[], &[])
}

/// An engine whose `review` prints as many bytes as the program's id, and which has no machine code.
fn printer() -> EngineImage {
    let exports = r#"
        (func (export "load") (param i32 i32 i32 i32 i32 i32) (result i32) i32.const 0)
        (func (export "unload") (param i32))
        (func (export "set-input") (param i32 i32 i64 i64) (result i32) i32.const 0)
        (func (export "set-draft") (param i32 i32 i64 i64) (result i32) i32.const 0)
        (func (export "patch-draft") (param i32 i32) (result i32) i32.const 0)
        (func (export "mutate") (param i32 i32 i32 i32 i32) (result i32) i32.const 0)
        (func (export "keep") (param i32 i32 i32) (result i32) i32.const 0)
        (func (export "forget") (param i32))
        (func (export "review") (param i32 i32 i32 i32 i32) (result i32)
            (i32.store (i32.const 32) (local.get 0)) i32.const 0)
        (func (export "render") (param i32 i32 i32 i32 i32) (result i32) i32.const 0)
        (func (export "claims") (param i32) (result i32) i32.const 0)
        (func (export "analyze") (param i32) (result i32) i32.const 0)
        (func (export "update-inventory") (param i32 i32 i32 i32 i32) (result i32) i32.const 0)"#;
    EngineImage { name: "printer", component: component("engine", exports).leak(), precompiled: b"" }
}

#[test]
fn every_engine_is_embedded_with_machine_code_that_loads() {
    assert_eq!(ENGINES.iter().map(|image| image.name).collect::<Vec<_>>(), ["cel", "gotemplate", "jinja", "rego"]);
    for image in ENGINES {
        let engine = sandbox(&[]).engine(image).unwrap();
        assert!(engine.is_precompiled(), "{image:?}");
        engine.instantiate(Limit::Memory).unwrap();
    }
}

#[test]
fn an_engine_whose_machine_code_does_not_load_is_compiled() {
    let engine = sandbox(&[]).engine(&printer()).unwrap();
    assert!(!engine.is_precompiled());
    engine.instantiate(Limit::Memory).unwrap().update_inventory(&mut call(), &[], None).unwrap();
}

#[test]
fn what_a_program_prints_counts_against_log() {
    let mut engine = sandbox(&["log=16"]).engine(&printer()).unwrap().instantiate(Limit::Memory).unwrap();
    let mut call = call();
    engine.review(&mut call, 16, &[], &[]).unwrap();
    assert_eq!(call.log().len(), 16);
    assert_eq!(breached(engine.review(&mut call, 1, &[], &[])), Limit::Log);
}

#[test]
fn an_instance_stays_usable_after_a_programs_own_failure() {
    let mut engine = jinja(&[], Limit::Memory);
    assert!(
        matches!(render(&mut engine, "a: {{ subject.b }}", "{}"), Err(CallError::Failed(cause)) if cause.contains("undefined"))
    );
    assert_eq!(render(&mut engine, "", "{}"), Ok(RenderStep::Done(Vec::new())));
}

#[test]
fn an_endless_program_breaches_call_time() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}".to_owned()
        + &"{% endfor %}".repeat(3);
    assert_eq!(breached(render(&mut jinja(&["call-time=100ms"], Limit::Memory), &endless, "{}")), Limit::CallTime);
}

#[test]
fn tenants_and_the_cluster_have_their_own_memory_limits() {
    let settings = ["memory=16Mi", "cluster-engine-memory=64Mi", "call-time=1m"];
    let padded = |mebibytes: usize| " ".repeat(mebibytes << 20) + "{}";
    assert_eq!(breached(render(&mut jinja(&settings, Limit::Memory), "", &padded(16))), Limit::Memory);
    let mut cluster = jinja(&settings, Limit::ClusterEngineMemory);
    render(&mut cluster, "", &padded(16)).unwrap();
    assert!(cluster.memory() > 16 << 20);
    assert_eq!(breached(render(&mut cluster, "", &padded(64))), Limit::ClusterEngineMemory);
}

#[test]
fn a_long_source_breaches_source_size() {
    let mut engine = jinja(&["source-size=10"], Limit::Memory);
    render(&mut engine, &" ".repeat(10), "{}").unwrap();
    assert_eq!(breached(render(&mut engine, &" ".repeat(11), "{}")), Limit::SourceSize);
}
