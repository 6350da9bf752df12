//! Gatekeeper's kinds, each as the revision in force.

use std::collections::HashMap;

use serde_json::Value;
use witgate_api::resources::InvalidSpec;
use witgate_cluster::{DiscoveryError, Mode};
use witgate_compat::{self as compat, ConstraintTemplate};
use witgate_evaluate::Code;
use witgate_gatekeeper::Options;
use witgate_semantics::kubernetes::{items, text, type_of};

use super::{Exporter, reader::as_written, unloaded::mark_unloaded};
use crate::{
    offline::{Held, describe},
    terminal::{self, Progress},
};

/// Templates come before their Constraints.
const GROUPS: [&str; 7] = [
    compat::TEMPLATES_GROUP,
    compat::CONSTRAINTS_GROUP,
    compat::MUTATIONS_GROUP,
    compat::EXPANSION_GROUP,
    compat::CONFIG_GROUP,
    compat::SYNC_SET_GROUP,
    compat::EXTERNAL_DATA_GROUP,
];

impl Exporter {
    pub(super) async fn gatekeepers_kinds(&mut self, options: &Options) -> anyhow::Result<()> {
        let of_group = |group: &'static str| self.reader.kinds.iter().filter(move |own| own.api.group == group);
        let kinds: Vec<_> = GROUPS.into_iter().flat_map(of_group).cloned().collect();
        let (progress, before) = (Progress::new("Exporting Gatekeeper's kinds", Some(kinds.len())), self.policies);
        let (mut templates, mut forbidden) = (HashMap::new(), Vec::new());
        for resource in &kinds {
            let found = self.reader.list(resource, None).await?;
            forbidden.extend(found.is_none().then(|| resource.api.plural.clone()));
            for stored in found.iter().flatten().filter(|own| own["metadata"]["deletionTimestamp"].is_null()) {
                match self.take(stored, options, &mut templates).await {
                    Ok(object) => object.into_iter().try_for_each(|object| self.write_policy(object))?,
                    Err(cause) => self.index.left_out.push(format!("{}: {cause}", describe(stored))),
                }
            }
            progress.advance(1);
        }
        if !forbidden.is_empty() && forbidden.len() == kinds.len() {
            forbidden = vec!["all of Gatekeeper's kinds".to_owned()];
        }
        self.forbidden.extend(forbidden);
        if options.mode == Some(Mode::Off) && self.policies > before {
            terminal::warn("witgate does not enforce Gatekeeper's kinds here; they are exported as Gatekeeper would");
        }
        for own in std::mem::take(&mut self.needs.settings.synced) {
            if self.reader.unavailable.contains_key(&own.group) {
                continue;
            }
            match self.reader.cluster.resolve(&own.api_version(), &own.kind).await {
                Ok(resource) => self.needs.add_read(resource, None),
                // There are none to miss.
                Err(DiscoveryError::MissingKind { .. }) if self.reader.kind(&own.group, &own.kind).is_some() => {}
                Err(DiscoveryError::MissingKind { .. }) => {
                    self.index.data.push(Held { group: own.group, kind: own.kind, namespaces: Vec::new() });
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The object to write, none if it has no effect, or why it cannot be run from a file.
    async fn take(
        &mut self,
        stored: &Value,
        options: &Options,
        templates: &mut HashMap<String, ConstraintTemplate>,
    ) -> Result<Option<Value>, String> {
        let own = items(&stored["status"]["byPod"]).find(|pod| pod["id"] == "witgate").unwrap_or(&Value::Null);
        let last_good = serde_json::from_str(text(&own["lastGood"]["spec"])).ok();
        let mut object = as_written(stored, last_good.unwrap_or_else(|| stored["spec"].clone()));
        let explain = |faults: Vec<InvalidSpec>| faults.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        match type_of(stored) {
            (compat::TEMPLATES_GROUP, _) => {
                let template = ConstraintTemplate::read(&object, options.engines()).map_err(explain)?;
                self.check(template.unbound(), Code::Inline(template.program.clone())).await?;
                template.program.files.iter().for_each(|file| self.needs.add_lookups(&self.reader, &file.text, None));
                templates.insert(template.kind.clone(), template);
            }
            (compat::CONSTRAINTS_GROUP, kind) => {
                let template = templates.get(kind);
                template.iter().for_each(|template| template.prune(&mut object));
                let read = template.map(|own| own.policy(&object).map_err(|invalid| explain(invalid.faults)));
                let loaded = match read.unwrap_or_else(|| Err("its template is left out".to_owned())) {
                    Ok(policy) => self.check(policy, Code::None).await,
                    Err(cause) => Err(cause),
                };
                match loaded {
                    Ok(()) => {}
                    // Gatekeeper itself passes over such a Constraint.
                    Err(cause) if own.is_null() => return Err(cause),
                    Err(cause) => {
                        object = as_written(stored, stored["spec"].clone());
                        mark_unloaded(&mut object, &cause);
                    }
                }
                self.policies += 1;
            }
            (compat::MUTATIONS_GROUP, _) => {
                self.check(compat::mutator(&object).map_err(explain)?, Code::None).await?;
                self.policies += 1;
            }
            (compat::EXPANSION_GROUP, _) => {
                self.check(compat::expansion(&object).map_err(explain)?, Code::None).await?
            }
            (compat::CONFIG_GROUP, _) => {
                let namespace = text(&stored["metadata"]["namespace"]);
                if options.misplaced_config(namespace, &self.index.installation.namespace).is_some() {
                    return Ok(None);
                }
                self.needs.settings.add(&compat::config(&object).map_err(explain)?);
            }
            (compat::SYNC_SET_GROUP, _) => self.needs.settings.add(&compat::sync_set(&object).map_err(explain)?),
            _ => return Err("external data needs the cluster, so from files a policy that asks for it fails".into()),
        }
        Ok(Some(object))
    }
}
