//! Turns a guest's function into the exports of its world. Only the macros are for guests' own use.

pub use policy_world::witgate::guest::types;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use types::{Answer, Description, Query, RenderStep, ReviewStep};
pub use wit_bindgen;

use crate::{
    About, Claim, Claimant, Cluster, Request, Result, Subject, Verdict,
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
///
/// With `claims = FUNCTION` at the end it also exports a `fn(&Claimant, Parameters) -> Result<Vec<Claim>>`, as the
/// world `claiming-policy`. A policy that only claims keys is `policy!(claims = FUNCTION, about)`.
#[macro_export]
macro_rules! policy {
    (claims = $claims:path, $about:expr $(,)?) => {
        $crate::export_world!(policy_world, export_policy, review, allow, ReviewStep, $claims, $about);
        $crate::export_claims!($claims);
    };
    ($function:path, $about:expr, claims = $claims:path $(,)?) => {
        $crate::policy!($function, $about);
        $crate::export_claims!($claims);
    };
    ($function:path, $about:expr $(,)?) => {
        $crate::export_world!(policy_world, export_policy, review, review, ReviewStep, $function, $about);
    };
}

/// Adds what `claiming-policy` has beyond `policy`. Bindings that were generated in this crate would put the type
/// `claim` into the world of every guest, so they are generated in the guest, where there is no path to `wit/`.
#[doc(hidden)]
#[macro_export]
macro_rules! export_claims {
    ($function:path) => {
        impl WitgateGuest {
            #[doc(hidden)]
            pub fn claims(
                object: &str,
                parameters: &str,
            ) -> ::std::result::Result<::std::vec::Vec<$crate::Claim>, ::std::string::String> {
                $crate::export::claims($function, object, parameters)
            }
        }

        #[cfg(target_arch = "wasm32")]
        #[allow(unreachable_pub, reason = "generated")]
        mod witgate_claims {
            $crate::export::wit_bindgen::generate!({
                inline: "
                    package witgate:guest@0.1.0;
                    interface keys {
                        record claim { key: string, parent: option<string>, shared-by: option<string>, noun: option<string> }
                    }
                    world claims {
                        use keys.{claim};
                        export claims: func(object: string, parameters: string) -> result<list<claim>, string>;
                    }
                ",
                path: [],
                runtime_path: "::witgate_sdk::export::wit_bindgen::rt",
            });

            struct Exports;

            impl Guest for Exports {
                fn claims(object: String, parameters: String) -> Result<Vec<Claim>, String> {
                    let lower = |$crate::Claim { key, parent, shared_by, noun, .. }| Claim { key, parent, shared_by, noun };
                    Ok(super::WitgateGuest::claims(&object, &parameters)?.into_iter().map(lower).collect())
                }
            }

            export!(Exports);
        }
    };
}

/// Exports a `fn(&Subject, Parameters) -> Result<Vec<Value>>` as a template, described by an [`About`].
#[macro_export]
macro_rules! template {
    ($function:path, $about:expr $(,)?) => {
        $crate::export_world!(template_world, export_template, render, render, RenderStep, $function, $about);
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_world {
    ($world:ident, $export:ident, $entry:ident, $run:ident, $step:ident, $function:path, $about:expr) => {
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
                $crate::export::$run($function, &input, &parameters, answers)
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

/// The review of a policy that only claims keys. It has no need to read the request.
pub fn allow<F>(_: F, _: &str, _: &str, _: Vec<Answer>) -> Result<ReviewStep, String> {
    Ok(ReviewStep::Done(Verdict::allow().lower()))
}

pub fn claims<P: DeserializeOwned>(
    claims: impl Fn(&Claimant, P) -> Result<Vec<Claim>>,
    object: &str,
    parameters: &str,
) -> Result<Vec<Claim>, String> {
    report_panics();
    let claimed = parse_parameters(parameters).and_then(|parameters| claims(&Claimant::new(object), parameters));
    claimed.map_err(|error| error.to_string())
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
    let result = parse_parameters(parameters).and_then(|parameters| run(&cluster, parameters));
    // Whatever the guest made of a missing answer is dropped, so swallowing that error cannot change a result.
    let unanswered = cluster.into_unanswered();
    if unanswered.is_empty() { result.map_err(|error| error.to_string()) } else { Ok(needs(unanswered)) }
}

fn parse_parameters<P: DeserializeOwned>(text: &str) -> Result<P> {
    parse("the parameters", if text == "null" { "{}" } else { text })
}
