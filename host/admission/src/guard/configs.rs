//! What the guard asks of namespace-configuration-operator's kinds, beside their spelling.

use serde_json::Value;
use witgate_api::model::Source;
use witgate_compat::nco::{Kind, Settings};
use witgate_evaluate::Code;

use super::{refuse_any, rights};
use crate::{
    Setup,
    review::{Refusal, Request},
};

/// The warnings for a new or changed spec that may go ahead.
pub(super) async fn judge(
    setup: &Setup,
    request: &Request,
    kind: &Kind,
    config: &Value,
) -> Result<Vec<String>, Refusal> {
    let name = config["metadata"]["name"].as_str().unwrap_or_default();
    let template = kind.template(name, &config["spec"], &Settings::default())?;
    rights::check(setup, &request.user_info, vec![(template.id.clone(), template.service_account.clone())]).await?;
    if let Source::Inline(program) = template.source.clone() {
        setup.services.evaluator.load_template(template, Code::Inline(program)).await?;
    }
    Ok(kind.warnings(&config["spec"]).iter().map(ToString::to_string).collect())
}

/// While the operator serves the kinds, only an unknown field that would be stored is refused. Its own CRDs store
/// none. witgate's do, so `kubectl`'s validation lets one pass, and the operator would overlook it.
pub(crate) fn judge_observed(request: &Request) -> Result<Vec<String>, Refusal> {
    let Some(kind) = Kind::named(&request.kind.kind) else { return Ok(Vec::new()) };
    let config = request.object()?;
    let stored = request.old_object()?.map(|old| kind.kept_unknown_fields(&old)).unwrap_or_default();
    refuse_any(kind.kept_unknown_fields(&config).into_iter().filter(|fault| !stored.contains(fault)).collect())?;
    Ok(kind.unknown_fields(&config).iter().map(ToString::to_string).collect())
}
