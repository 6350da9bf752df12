//! The kinds of other projects, each as the revision in force.

use witgate_api::format::Role;
use witgate_cluster::DiscoveryError;
use witgate_controller::format::{ClusterFormat, Exported};

use super::{Exporter, policies::mark_unloaded, reader::as_written};
use crate::{
    offline::{ExportedKind, describe},
    terminal::{self, Progress},
};

impl Exporter {
    pub(super) async fn export_format(&mut self, format: &dyn ClusterFormat) -> anyhow::Result<()> {
        let mut kinds = Vec::new();
        for kind in format.kinds().into_iter().filter(|kind| matches!(kind.role, Role::Policy | Role::Support)) {
            let served = self.reader.kinds.iter().filter(|served| kind.is(&served.api.group, &served.api.kind));
            kinds.extend(served.cloned());
        }
        let progress = Progress::new(&format!("Exporting {}'s kinds", format.name()), Some(kinds.len()));
        let mut stored = Vec::new();
        let mut forbidden = Vec::new();
        for resource in &kinds {
            match self.reader.list(resource, None).await? {
                Some(objects) => stored.extend(objects),
                None => forbidden.push(resource.api.plural.clone()),
            }
            progress.advance(1);
        }
        if !forbidden.is_empty() && forbidden.len() == kinds.len() {
            forbidden = vec![format!("all of {}'s kinds", format.name())];
        }
        self.forbidden.extend(forbidden);
        stored.retain(|object| object["metadata"]["deletionTimestamp"].is_null());

        let export = format.export(&stored, &self.evaluator, &self.index.installation.namespace).await;
        for (stored, exported) in stored.iter().zip(export.objects) {
            match exported {
                Exported::InForce(spec) => self.write_policy(as_written(stored, spec))?,
                Exported::Failing(cause) => {
                    let mut object = as_written(stored, stored["spec"].clone());
                    mark_unloaded(&mut object, &cause);
                    self.write_policy(object)?;
                }
                Exported::LeftOut(cause) => self.index.left_out.push(format!("{}: {cause}", describe(stored))),
                Exported::NoEffect => {}
            }
        }
        self.policies += export.policies;
        if let Some(warning) = export.warning {
            terminal::warn(warning);
        }
        for file in export.programs.iter().flat_map(|program| &program.files) {
            self.needs.add_lookups(&self.reader, &file.text, None);
        }
        for synced in export.settings.synced {
            if self.reader.unavailable.contains_key(&synced.group) {
                continue;
            }
            match self.reader.cluster.resolve(&synced.api_version(), &synced.kind).await {
                Ok(resource) => self.needs.add_read(resource, None),
                // The cluster does not serve this version, so no objects of it are missing.
                Err(DiscoveryError::MissingKind { .. }) if self.reader.kind(&synced.group, &synced.kind).is_some() => {}
                Err(DiscoveryError::MissingKind { .. }) => {
                    self.index.data.push(ExportedKind {
                        group: synced.group,
                        kind: synced.kind,
                        namespaces: Vec::new(),
                    });
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
