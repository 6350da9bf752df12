//! Cleans up after a template that no longer exists.
//!
//! Templates have no finalizer, so neither a namespace's deletion nor an uninstall can hang on the controller. The
//! inventory outlives its template, and the API server's history says how that ended.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};
use witgate_api::model::{Id, Template};
use witgate_reconcile::{Evidence, Holder, Inventory, Problem, Pruned, Pruner, Reason};

use crate::templating::{context::Context, definition::Definition, head::Head};

const AT_ONCE: usize = 32;

/// `last` is the template as it was last seen, unless it vanished while no controller ran. Its absence was first
/// seen at `since`. It is done once the inventory is empty.
pub(crate) async fn retire(
    context: &Arc<Context>,
    inventory: &Inventory,
    id: &Id,
    last: Option<&Definition>,
    since: Instant,
) -> Result<Pruned, Problem> {
    let mut all = Pruned::default();
    if inventory.objects() > 0 {
        let mut head = Head::of(inventory);
        let evidence = evidence(context, inventory, &mut head, id, last).await?;
        // A renamed template is a new one that wants the same objects.
        while let Some(due) = context.activity.delay(id, since, since).filter(|_| evidence == Evidence::TemplateDeleted)
        {
            sleep_until(due).await;
        }
        // Its successor of the same name may not have reached the watch.
        if evidence == Evidence::TemplateDeleted {
            let again = context.templates_like(id).get_metadata_opt(&id.name).await;
            if again.map_err(|error| Problem::new(Reason::Unavailable, witgate_cluster::explain(&error)))?.is_some() {
                return Err(Problem::new(Reason::Unavailable, "the template exists again"));
            }
        }
        let template = last_template(context, &head, id);
        let writer = match &template {
            Some(template) => context.writer(template).await,
            None => Err(Problem::new(Reason::MissingServiceAccount, "its ServiceAccount is not known")),
        };
        let (upkeep, writer) = (&template.map(|template| template.upkeep).unwrap_or_default(), writer.as_ref());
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

/// What was last seen in a cache, or is missing from one, can only speak for keeping.
async fn evidence(
    context: &Context,
    inventory: &Inventory,
    head: &mut Head,
    id: &Id,
    last: Option<&Definition>,
) -> Result<Evidence, Problem> {
    if let Some(namespace) = &id.namespace
        && context.is_ending(namespace).await
    {
        return Ok(Evidence::TemplateOrphaned);
    }
    if head.end.is_none() && last.is_some_and(|last| last.is_orphaning) {
        head.end = Some((Evidence::TemplateOrphaned, serde_json::Value::Null));
    }
    let evidence = head.find_end(context, id).await?;
    if !head.uid.is_empty() {
        head.store(inventory).await?;
    }
    Ok(evidence)
}

/// With the ServiceAccount that wrote the objects. An opt-in that was withdrawn at the last moment counts as withdrawn.
fn last_template(context: &Context, head: &Head, id: &Id) -> Option<Template> {
    let model = |spec| context.services.template_kinds.of(id).to_model(id, spec).ok();
    let in_force = head.latest.as_ref().and_then(|latest| model(&latest.spec));
    match (in_force, head.end.as_ref().filter(|(_, spec)| !spec.is_null()).and_then(|(_, spec)| model(spec))) {
        (Some(in_force), Some(last)) => Some(Template { upkeep: last.upkeep, ..in_force }),
        (in_force, last) => in_force.or(last),
    }
}
