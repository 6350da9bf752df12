//! The command inside a built component, which `wasmtime run FILE < pod.yaml` starts.
//!
//! It does for one guest what `witgate test` or `witgate render` does for a cluster's policy or template that has no
//! match of its own, by the same rules in `witgate-semantics`. Results go to standard output and the rest to standard
//! error. It succeeds only if every object was read, and allowed or rendered.

#![cfg(target_arch = "wasm32")]

mod claims;
mod input;
mod invocation;
mod options;
mod policy;
mod request;
mod stdio;
mod template;
mod workloads;

use invocation::Invocation;
use options::Options;

#[allow(unreachable_pub, reason = "generated")]
mod bindings {
    wit_bindgen::generate!({
        path: ["../../../wit", "../../../wit/engine", "../wit"],
        world: "witgate:packaging/runner",
        generate_all,
    });
}

/// An error is a message for people.
type Result<T, E = String> = std::result::Result<T, E>;

struct Runner;

bindings::export!(Runner with_types_in bindings);

impl bindings::exports::wasi::cli::run::Guest for Runner {
    fn run() -> Result<(), ()> {
        let is_allowed = run().map_err(|error| stdio::report("error", &error))?;
        if is_allowed { Ok(()) } else { Err(()) }
    }
}

fn run() -> Result<bool> {
    let world = bindings::guest_world();
    let is_policy = world != "template";
    let description = bindings::describe();
    let arguments = bindings::wasi::cli::environment::get_arguments();
    let Some(options) = Options::parse(&arguments, is_policy)? else {
        let program = arguments.first().map_or("FILE", String::as_str);
        return stdio::print(&options::help(program, is_policy, &description)).map(|()| true);
    };
    let mut invocation = Invocation::new(description, options)?;
    if world == "claiming-policy" {
        invocation.claims = Some(claims::of_files(&invocation)?);
    }
    if is_policy { policy::judge_all(&invocation) } else { template::render_all(&invocation).map(|()| true) }
}
