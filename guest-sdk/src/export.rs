//! Turns a guest's function into the exports of its world. Only the macros are for guests' own use.

pub use policy_world::witgate::guest::types;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use types::{Answer, Description, Query, RenderStep, ReviewStep};

use crate::{
    About, Cluster, Request, Result, Subject, Verdict,
    json::{parse, print},
    log::report_panics,
};

pub mod policy_world {
    wit_bindgen::generate!({
        path: "../wit",
        world: "policy",
        pub_export_macro: true,
        export_macro_name: "export_policy",
        generate_unused_types: true,
        additional_derives: [PartialEq, Eq, PartialOrd, Ord],
    });
}

pub mod template_world {
    wit_bindgen::generate!({
        path: "../wit",
        world: "template",
        pub_export_macro: true,
        export_macro_name: "export_template",
        with: { "witgate:guest/types@0.1.0": crate::export::types },
    });
}

/// Exports a `fn(&Request, Parameters) -> Result<Verdict>` as a policy, described by an [`About`].
#[macro_export]
macro_rules! policy {
    ($function:path, $about:expr $(,)?) => {
        $crate::export_world!(policy_world, export_policy, review, ReviewStep, $function, $about);
    };
}

/// Exports a `fn(&Subject, Parameters) -> Result<Vec<Value>>` as a template, described by an [`About`].
#[macro_export]
macro_rules! template {
    ($function:path, $about:expr $(,)?) => {
        $crate::export_world!(template_world, export_template, render, RenderStep, $function, $about);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_world {
    ($world:ident, $export:ident, $entry:ident, $step:ident, $function:path, $about:expr) => {
        /// Public, so that the guest's function counts as used in a native build too.
        #[doc(hidden)]
        pub struct WitgateGuest;

        impl $crate::export::$world::Guest for WitgateGuest {
            fn describe() -> $crate::export::types::Description {
                $crate::export::describe($function, || $about)
            }

            fn $entry(
                input: ::std::string::String,
                parameters: ::std::string::String,
                answers: ::std::vec::Vec<$crate::export::types::Answer>,
            ) -> ::std::result::Result<$crate::export::types::$step, ::std::string::String> {
                $crate::export::$entry($function, &input, &parameters, answers)
            }
        }

        #[cfg(target_arch = "wasm32")]
        $crate::export::$world::$export!(WitgateGuest with_types_in $crate::export::$world);
    };
}

/// The function is here only to name the type of its parameters.
pub fn describe<Input, P: JsonSchema, Output>(
    _: impl Fn(Input, P) -> Output,
    about: impl Fn() -> About,
) -> Description {
    report_panics();
    about().with_parameters::<P>()
}

pub fn review<P: DeserializeOwned>(
    policy: impl Fn(&Request, P) -> Result<Verdict>,
    request: &str,
    parameters: &str,
    answers: Vec<Answer>,
) -> Result<ReviewStep, String> {
    round(parameters, answers, ReviewStep::Needs, |cluster, parameters| {
        Ok(ReviewStep::Done(policy(&Request::new(request, cluster)?, parameters)?.lower()))
    })
}

pub fn render<P: DeserializeOwned>(
    template: impl Fn(&Subject, P) -> Result<Vec<Value>>,
    subject: &str,
    parameters: &str,
    answers: Vec<Answer>,
) -> Result<RenderStep, String> {
    round(parameters, answers, RenderStep::Needs, |cluster, parameters| {
        let objects = template(&Subject::new(subject, cluster)?, parameters)?;
        Ok(RenderStep::Done(objects.iter().map(print).collect()))
    })
}

fn round<P: DeserializeOwned, Step>(
    parameters: &str,
    answers: Vec<Answer>,
    needs: fn(Vec<Query>) -> Step,
    run: impl FnOnce(&Cluster, P) -> Result<Step>,
) -> Result<Step, String> {
    report_panics();
    let cluster = Cluster::new(answers);
    let parameters = parse("the parameters", if parameters == "null" { "{}" } else { parameters });
    let result = parameters.and_then(|parameters| run(&cluster, parameters));
    // Whatever the guest made of a missing answer is dropped, so swallowing that error cannot change a result.
    let unanswered = cluster.into_unanswered();
    if unanswered.is_empty() { result.map_err(|error| error.to_string()) } else { Ok(needs(unanswered)) }
}
