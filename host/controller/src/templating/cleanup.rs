//! Cleans up after a template that no longer exists.
//!
//! Templates have no finalizer, so neither a namespace's deletion nor an uninstall can hang on the controller. The
//! inventory outlives its template, and the API server's history says how that ended.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use witgate_api::model::{Id, Template};
use witgate_reconcile::{Evidence, Holder, Inventory, Problem, Pruned, Pruner, Reason};

use super::{
    context::{Context, unavailable},
    definition::Definition,
    stored_state::StoredState,
};

const AT_ONCE: usize = 32;

/// `last` is the template as it was last seen, unless it vanished while no controller ran. Its absence was first
/// seen at `since`. It is done once the inventory is empty.
pub(crate) async fn clean_up(
    context: &Arc<Context>,
    inventory: &Inventory,
    id: &Id,
    last: Option<&Definition>,
    since: Instant,
) -> Result<Pruned, Problem> {
    let mut all = Pruned::default();
    if inventory.objects() > 0 {
        let mut stored_state = StoredState::of(inventory);
        let evidence = evidence(context, inventory, &mut stored_state, id, last).await?;
        if evidence == Evidence::TemplateDeleted {
            // A renamed template is a new one that wants the same objects.
            while let Some(due) = context.activity.delay(id, since, since) {
                sleep_until(due).await;
            }
            // A new template of the same name may not have reached the watch.
            if context.templates_like(id).get_metadata_opt(&id.name).await.map_err(unavailable)?.is_some() {
                return Err(Problem::new(Reason::Unavailable, "the template exists again"));
            }
        }
        let template = last_template(context, &stored_state, id);
        let writer = match &template {
            Some(template) => context.writer(template).await,
            None => Err(Problem::new(Reason::MissingServiceAccount, "its ServiceAccount is not known")),
        };
        let upkeep = &template.map(|template| template.upkeep).unwrap_or_default();
        let writer = writer.as_ref();
        let one = |holder: Holder| async move {
            let pruner =
                Pruner { reconciler: &context.reconciler, inventory, holder: &holder, upkeep, writer, evidence };
            pruner.carry_out(&pruner.plan(&inventory.records(&holder.subject), &[], &[])).await
        };
        let each: Vec<_> = stream::iter(inventory.holders()).map(one).buffer_unordered(AT_ONCE).collect().await;
        each.into_iter().for_each(|pruned| all.extend(pruned));
    }
    inventory.flush().await?;
    if inventory.objects() == 0 {
        inventory.store_owner_state(String::new()).await?;
    }
    Ok(all)
}

/// What was last seen in a cache, or is missing from one, is evidence only for keeping objects.
async fn evidence(
    context: &Context,
    inventory: &Inventory,
    stored_state: &mut StoredState,
    id: &Id,
    last: Option<&Definition>,
) -> Result<Evidence, Problem> {
    if let Some(namespace) = &id.namespace
        && context.is_ending(namespace).await
    {
        return Ok(Evidence::TemplateOrphaned);
    }
    if stored_state.end.is_none() && last.is_some_and(|last| last.is_orphaning) {
        stored_state.end = Some((Evidence::TemplateOrphaned, serde_json::Value::Null));
    }
    let evidence = stored_state.find_end(context, id).await?;
    if !stored_state.uid.is_empty() {
        stored_state.store(inventory).await?;
    }
    Ok(evidence)
}

/// With the ServiceAccount that wrote the objects. An opt-in that was withdrawn at the last moment counts as withdrawn.
fn last_template(context: &Context, stored_state: &StoredState, id: &Id) -> Option<Template> {
    let model = |spec| context.services.template_kinds.of(id).to_model(id, spec).ok();
    let in_force = stored_state.latest.as_ref().and_then(|latest| model(&latest.spec));
    match (in_force, stored_state.end.as_ref().filter(|(_, spec)| !spec.is_null()).and_then(|(_, spec)| model(spec))) {
        (Some(in_force), Some(last)) => Some(Template { upkeep: last.upkeep, ..in_force }),
        (in_force, last) => in_force.or(last),
    }
}
