//! What is checked, and what is bounded, before a component's first call.

use std::{fs, path::Path};

use serde_json::json;
use witgate_limits::Limit;
use witgate_sandbox::{CallError, Config, GuestKind, LoadError, Sandbox, digest};

use crate::{call, component, guest, limits, review, sandbox, wat_policy};

/// With an empty `compiler`, witgate's own.
fn compiling(settings: &[&str], cache_dir: Option<&Path>, compiler: &[&str]) -> Sandbox {
    let mut config =
        Config { cache_dir: cache_dir.map(Path::to_owned), ..witgate_test_guests::config(limits(settings)) };
    if !compiler.is_empty() {
        config.compiler = compiler.iter().map(Into::into).collect();
    }
    Sandbox::new(config).unwrap()
}

#[track_caller]
fn refused_for(sandbox: &Sandbox, bytes: &[u8]) -> Limit {
    match sandbox.load(bytes) {
        Err(LoadError::Breach(breach)) => breach.limit,
        other => panic!("expected a breach, not {other:?}"),
    }
}

/// One function of many blocks, which takes the compiler much time and memory.
fn laborious(blocks: usize) -> Vec<u8> {
    wat_policy("", &"(if (local.get 0) (then (local.set 1 (i32.load (local.get 1)))))".repeat(blocks))
}

#[test]
fn a_component_says_what_it_is() {
    let policy = guest("default-labels", &[]);
    assert_eq!(policy.digest(), digest(&witgate_test_guests::bytes("default-labels")));
    assert_eq!((policy.kind(), policy.description().mutates), (GuestKind::Policy, true));
    assert!(policy.description().parameters_schema.as_ref().unwrap().contains(r#""required":["labels"]"#));
    let misused = policy.render(&mut call(), "{}", "{}", &[]);
    assert_eq!(misused, Err(CallError::Failed("the component is a policy, not a template".into())));
    assert_eq!(guest("misbehave-template", &[]).kind(), GuestKind::Template);
}

#[test]
fn what_is_not_a_guest_is_refused_with_the_reason() {
    let sandbox = sandbox(&[]);
    let error = |bytes: &[u8]| sandbox.load(bytes).unwrap_err();
    for text in ["", "\0asm", "(component)", "apiVersion: v1"] {
        assert_eq!(error(text.as_bytes()), LoadError::NotWasm);
    }
    assert_eq!(error(&wat::parse_str("(module)").unwrap()), LoadError::CoreModule);
    let whole = wat_policy("", "");
    let truncated = error(&whole[..whole.len() / 2]);
    assert!(matches!(&truncated, LoadError::Invalid(cause) if cause.starts_with("failed to parse")), "{truncated}");

    for (exports, reason) in [
        (&["describe"][..], "it exports neither `review` nor `render`"),
        (&["review"], "it does not export `describe`"),
        (&["describe", "review", "render"], "it exports both"),
        (&["describe", "render"], "`render` has the wrong type"),
    ] {
        let exports: String = exports.iter().map(|name| format!(r#"(export "{name}" (func $f))"#)).collect();
        let text = format!(
            r#"(component (core module $m (func (export "f"))) (core instance $i (instantiate $m))
                (func $f (canon lift (core func $i "f"))) {exports})"#
        );
        let error = error(&wat::parse_str(text).unwrap());
        assert!(matches!(&error, LoadError::WrongWorld(cause) if cause.starts_with(reason)), "{error}");
    }
}

#[test]
fn instantiation_and_describe_run_under_the_limits() {
    let sandbox = sandbox(&["call-time=100ms", "memory=1Mi"]);
    let start = "(func $start (loop $again (br $again))) (start $start)";
    assert_eq!(refused_for(&sandbox, &wat_policy(start, "")), Limit::CallTime);
    assert_eq!(refused_for(&sandbox, &wat_policy("(memory 16)", "")), Limit::Memory);
    assert_eq!(refused_for(&sandbox, &wat_policy("(table 200000 funcref)", "")), Limit::Memory);

    let exports = r#"(func (export "describe") (result i32) unreachable)
        (func (export "review") (param i32 i32 i32 i32 i32 i32) (result i32) i32.const 0)"#;
    let error = sandbox.load(&component("policy", exports)).unwrap_err();
    assert_eq!(error.to_string(), "`describe` failed: trapped: wasm `unreachable` instruction executed");
}

#[test]
fn the_number_of_memories_is_bounded() {
    let error = sandbox(&[]).load(&wat_policy(&"(memory 0)".repeat(16), "")).unwrap_err();
    assert!(error.to_string().contains("memory count too high"), "{error}");
}

#[test]
fn a_large_component_breaches_module_size() {
    let policy = wat_policy("", "");
    let sized = |size: usize| sandbox(&[&format!("module-size={size}")]);
    sized(policy.len()).load(&policy).unwrap();
    assert_eq!(refused_for(&sized(policy.len() - 1), &policy), Limit::ModuleSize);
}

#[test]
fn a_component_that_is_slow_to_compile_breaches_compile_time() {
    let sandbox = compiling(&["compile-time=250ms"], None, &[]);
    sandbox.load(&laborious(1)).unwrap();
    assert_eq!(refused_for(&sandbox, &laborious(50_000)), Limit::CompileTime);
}

#[test]
fn a_component_that_is_costly_to_compile_breaches_compile_memory() {
    let sandbox = compiling(&["compile-memory=8Mi"], None, &[]);
    sandbox.load(&laborious(1)).unwrap();
    assert_eq!(refused_for(&sandbox, &laborious(20_000)), Limit::CompileMemory);
}

#[test]
fn a_compiler_that_hangs_is_killed() {
    let sandbox = compiling(&["compile-time=1ms"], None, &["sleep", "3600"]);
    assert_eq!(refused_for(&sandbox, &wat_policy("", "")), Limit::CompileTime);
}

#[test]
fn a_compiler_that_is_missing_or_is_stopped_from_outside_is_the_hosts_fault() {
    for (compiler, reason) in [
        (&["/no/such/compiler"][..], "cannot run the compiler"),
        (&["false"], "the compiler ended with"),
        (&["sh", "-c", "kill -KILL $$"], "the compiler ended with"),
    ] {
        let error = compiling(&[], None, compiler).load(&wat_policy("", "")).unwrap_err();
        assert!(matches!(&error, LoadError::Host(cause) if cause.starts_with(reason)), "{error}");
    }
}

#[test]
fn a_compiler_that_crashes_is_the_components_error() {
    for script in ["ulimit -c 0; kill -SEGV $$", "ulimit -c 0; kill -ABRT $$", "echo panicked >&2; exit 101"] {
        let error = compiling(&[], None, &["sh", "-c", script]).load(&wat_policy("", "")).unwrap_err();
        assert!(matches!(&error, LoadError::Crash(_)), "{error}");
    }
}

#[test]
fn a_small_component_cannot_compile_to_a_large_one() {
    // Two bytes far apart make an initial image of all that lies between them.
    let sparse = |index| {
        format!(
            r#"(memory $m{index} 16) (data (memory $m{index}) (i32.const 0) "a") (data (memory $m{index}) (i32.const 1000000) "z")"#
        )
    };
    let error = sandbox(&[]).load(&wat_policy(&(0..8).map(sparse).collect::<String>(), "")).unwrap_err();
    assert!(matches!(&error, LoadError::Invalid(cause) if cause.contains("may be kept")), "{error}");
}

#[test]
fn the_cache_spares_the_compiler_and_a_torn_file_is_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let policy = wat_policy(r#"(data (i32.const 8192) "initial memory")"#, "");
    let run = |compiler| {
        let loaded = compiling(&[], Some(cache.path()), compiler).load(&policy)?;
        Ok::<_, LoadError>(review(&loaded, &mut call(), json!({})).unwrap())
    };
    run(&[]).unwrap();
    run(&["false"]).unwrap();

    let file = fs::read_dir(cache.path().join("compiled")).unwrap().next().unwrap().unwrap().path();
    fs::write(&file, &fs::read(&file).unwrap()[..4096]).unwrap();
    assert!(matches!(run(&["false"]), Err(LoadError::Host(_))));
    run(&[]).unwrap();
    run(&["false"]).unwrap();
}

#[test]
fn a_loaded_component_outlives_its_cache() {
    let cache = tempfile::tempdir().unwrap();
    let policy = compiling(&[], Some(cache.path()), &[]).load(&wat_policy("", "")).unwrap();
    cache.close().unwrap();
    review(&policy, &mut call(), json!({})).unwrap();
}

#[test]
fn a_cache_that_cannot_be_used_is_done_without() {
    let not_a_directory = tempfile::NamedTempFile::new().unwrap();
    compiling(&[], Some(not_a_directory.path()), &[]).load(&wat_policy("", "")).unwrap();
}
