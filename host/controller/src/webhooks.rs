//! The chart's webhook configurations. `stored` watches them, `rules` derives what each entry should be sent, `writer`
//! writes that, and `sync` checks that the API server has it. `narrowing` finds what others have added to the entries.

mod narrowing;
mod rules;
mod stored;
mod sync;
mod tenants;
mod writer;

use std::sync::Arc;

use serde_json::Value;
pub(crate) use stored::{StoredConfigurations, follow};
use tokio::sync::watch;
use witgate_cluster::tasks::{self, Task};
use witgate_evaluate::Lane;
use witgate_semantics::kubernetes::text;
use witgate_webhook::Admitter;

use crate::{Services, admission::Coverage, certificate::Tls};

pub(crate) fn start(
    services: &Services,
    admitter: &Admitter,
    tls: &Tls,
    stored: watch::Receiver<Option<StoredConfigurations>>,
    coverage: watch::Sender<Coverage>,
) -> [Task; 2] {
    let writer = Arc::new(writer::ConfigurationWriter::new(services.cluster.account()));
    let write = writer.clone().run(services.clone(), tls.clone());
    let sync = sync::RuleSync { services: services.clone(), sets: admitter.subscribe(), stored, writer, coverage };
    [tasks::spawn("writing the webhook rules", write), tasks::spawn("deriving the webhook rules", sync.run())]
}

fn route_of(mutating: bool, lane: Lane) -> String {
    format!("/{}/{}", if mutating { "mutate" } else { "validate" }, lane.path())
}

/// An entry's name says what it calls: `tenant-deny.validate.witgate.dev` calls `/validate/tenant-deny`.
fn route(entry: &Value) -> String {
    text(&entry["name"]).trim_end_matches(".witgate.dev").rsplit('.').flat_map(|segment| ["/", segment]).collect()
}
