//! `witgate.image` and `witgate.signatures`, which the host answers between rounds.

use std::sync::LazyLock;

use cel::{
    Env,
    common::{
        types::{CelMap, CelString},
        value::Val,
    },
};
use serde_json::Value as Argument;
use witgate_engine_kit::ImageQuery;

use super::{Declared, answers};
use crate::{mutate::json, value::Json};

const IMAGE: &str = "witgate.image";
const SIGNATURES: &str = "witgate.signatures";

pub(crate) fn is_lookup(function: &str) -> bool {
    matches!(function, IMAGE | SIGNATURES)
}

/// The environment that has this function, if it is one of these. It is built only for a policy that names one.
pub(super) fn environment_of(function: &str) -> Option<&'static Env> {
    static ENVIRONMENT: LazyLock<Env> = LazyLock::new(|| {
        let mut environment = Env::default();
        declare(&mut environment).expect("no two overloads overlap");
        environment
    });
    is_lookup(function).then(|| &*ENVIRONMENT)
}

fn declare(environment: &mut Env) -> Declared {
    overloads! { environment;
        function IMAGE => |image: CelString| ask(ImageQuery::Image, &image.inner().into())?;
        function IMAGE => |fields: CelMap| ask(ImageQuery::Image, &json::of(fields)?)?;
        function SIGNATURES => |image: CelString| ask(ImageQuery::Signatures, &image.inner().into())?;
        function SIGNATURES => |fields: CelMap| ask(ImageQuery::Signatures, &json::of(fields)?)?;
    }
    Ok(())
}

fn ask<'v>(query: ImageQuery, argument: &Argument) -> Result<Box<dyn Val + 'v>, String> {
    let lookups = answers::current().ok_or("an image cannot be looked up here")?;
    answers::first(&lookups, query.with(argument.to_string())).map(|Json(answer)| answer)
}
