//! OPA's builtins that this engine does not have.
//!
//! A policy that names one is refused. A unit test may replace one with `with`, and fails if it reaches the original.

use super::{Builtin, impure};

macro_rules! absent {
    ($($name:literal / $arity:literal),* $(,)?) => {
        &[$(impure($name, $arity, |cx, _| {
            cx.fail(None, concat!("the builtin ", $name, " is not supported; replace it: `with ", $name, " as …`"))
        }),)*]
    };
}

const BUILTINS: &[Builtin] = absent![
    "graphql.is_valid" / 2,
    "graphql.parse" / 2,
    "graphql.parse_and_verify" / 2,
    "graphql.parse_query" / 1,
    "graphql.parse_schema" / 1,
    "graphql.schema_is_valid" / 1,
    "http.send" / 1,
    "io.jwt.encode_sign" / 3,
    "io.jwt.encode_sign_raw" / 3,
    "net.lookup_ip_addr" / 1,
    "opa.runtime" / 0,
    "providers.aws.sign_req" / 3,
    "rego.metadata.chain" / 0,
    "rego.metadata.rule" / 0,
    "rego.parse_module" / 2,
];

pub(crate) fn find(name: &str) -> Option<&'static Builtin> {
    BUILTINS.iter().find(|builtin| builtin.name == name)
}
