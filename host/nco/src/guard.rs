//! Checks writes to the operator's kinds.

use std::{future::ready, sync::Arc};

use serde_json::Value;
use witgate_api::{model::Source, resources::InvalidSpec};
use witgate_controller::{
    Services,
    admission::guard::{Refusal, Request, check_impersonation, has_new_spec, route},
    format::{GuardedKinds, Mode},
};
use witgate_evaluate::Code;
use witgate_semantics::kubernetes::text;
use witgate_webhook::{Answer, Route};

use crate::config::{KINDS, Kind, Settings};

/// The guard's path while witgate serves the kinds.
const OWNED_PATH: &str = "/guard/nco";
/// The guard's path while the operator serves the kinds.
const OBSERVED_PATH: &str = "/guard/nco-observed";

/// Each path gets the configs in only one mode. The path that fails closed would otherwise stop the operator itself.
pub(crate) fn set_mode(services: &Services, mode: Option<Mode>) {
    services.guarded_kinds.send_modify(|guarded| {
        for (path, called_in) in [(OWNED_PATH, Mode::Own), (OBSERVED_PATH, Mode::Observe)] {
            let kinds = |mode| KINDS.iter().filter(|_| mode == called_in).map(|kind| &kind.row).collect();
            guarded.insert(path, mode.map_or(GuardedKinds::Undecided, |mode| GuardedKinds::These(kinds(mode))));
        }
    });
}

pub(crate) fn routes(services: &Services) -> Vec<Arc<dyn Route>> {
    let shared = services.clone();
    vec![
        route(OWNED_PATH, services, move |request| check_owned(shared.clone(), request)),
        route(OBSERVED_PATH, services, |request| ready(check_observed(&request))),
    ]
}

fn allow(request: &Request, warnings: &[InvalidSpec]) -> Result<Answer, Refusal> {
    Ok(Answer::allow(&request.uid).with_warnings(warnings.iter().map(ToString::to_string).collect()))
}

async fn check_owned(services: Services, request: Request) -> Result<Answer, Refusal> {
    let Some(kind) = Kind::named(&request.kind.kind).filter(|_| request.operation != "DELETE") else {
        return allow(&request, &[]);
    };
    let config = request.object()?;
    if !has_new_spec(&config, request.old_object()?.as_ref(), |config: &Value| kind.unknown_fields(config))? {
        return allow(&request, &[]);
    }
    Refusal::of_any(services.formats.mistakes(&config).refusals)?;
    let template = kind.template(text(&config["metadata"]["name"]), &config["spec"], &Settings::default())?;
    let account = (template.id.clone(), template.service_account.clone());
    check_impersonation(&services, &request.user_info, vec![account]).await?;
    if let Source::Inline(program) = template.source.clone() {
        services.evaluator.load_template(template, Code::Inline(program)).await?;
    }
    allow(&request, &kind.warnings(&config["spec"]))
}

/// While the operator serves the kinds, only an unknown field that would be stored is refused. Its own CRDs store
/// none. witgate's do, so `kubectl`'s validation lets one pass, and the operator would overlook it.
fn check_observed(request: &Request) -> Result<Answer, Refusal> {
    let Some(kind) = Kind::named(&request.kind.kind) else { return allow(request, &[]) };
    let config = request.object()?;
    let stored = request.old_object()?.map(|old| kind.kept_unknown_fields(&old)).unwrap_or_default();
    Refusal::of_any(kind.kept_unknown_fields(&config).into_iter().filter(|fault| !stored.contains(fault)).collect())?;
    allow(request, &kind.unknown_fields(&config))
}
