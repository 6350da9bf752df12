//! Carries out the step of an object of which only some fields are the template's.

use witgate_cluster::Moment;

use super::{
    Pass,
    object::{Object, undone},
};
use crate::{
    Problem, Reason,
    changes::all_changes,
    form::Observed,
    plan::Step,
    requests::code,
    write::{Failure, Write},
};

/// Templates that share an object all write it at the moment that it appears.
const ATTEMPTS: usize = 4;

impl Object<'_> {
    pub(super) async fn keep_fields(&mut self, write: &Write<'_>, step: Step) -> Result<(), Failure> {
        for _ in 1..ATTEMPTS {
            match self.set_fields(write, step).await {
                Err(failure) if failure.is_conflict() => {}
                done => return done,
            }
        }
        self.set_fields(write, step).await
    }

    async fn set_fields(&mut self, write: &Write<'_>, step: Step) -> Result<(), Failure> {
        let (Pass { reconciler, inventory, holder, writer, .. }, desired) = (self.pass, write.desired);
        let permit = writer.permits.acquire().await;
        let live = write.endpoint().get().await?;
        let live = live.ok_or_else(|| Problem::new(Reason::Unavailable, "it has just been deleted"))?;
        drop(permit);
        let record = &mut self.records[self.index];
        let earlier = inventory.edits_in(record, &live);
        let mut revised = reconciler.sharers.revise(&desired.key, holder, &live, &desired.rendered(), &earlier);
        let unwritten = record.clone();
        inventory.record_edits(record, &live, &revised.pending(&earlier), desired.is_confidential())?;
        let mut answer = live.clone();
        if revised.object != live {
            // Afterwards, nothing could tell what was there before.
            inventory.commit(&holder.subject, self.records).await?;
            let _permit = writer.permits.acquire().await;
            reconciler.sharers.note_write(&desired.key, holder, None);
            let written = write.edit(&live, revised.object.clone(), false).await;
            // The tenant may yet set the same values itself. With a status, the first of two requests may have passed.
            if matches!(&written, Err(Failure::Request(error)) if (400..500).contains(&code(error)))
                && !desired.has_status
            {
                self.records[self.index] = unwritten;
                reconciler.sharers.reset(&desired.key, holder, earlier);
            }
            answer = written?;
            reconciler.sharers.note_write(&desired.key, holder, Some(&answer));
            if let Some(undone) = undone(desired, &live, &all_changes(&live, &answer)) {
                self.count_repair(write, step, Some(undone));
            }
        }
        revised.note_answer(&answer);
        let record = &mut self.records[self.index];
        inventory.record_edits(record, &live, &revised.edits, desired.is_confidential())?;
        record.note_written(desired, Observed::of_any_fields(&answer, reconciler.digester()).seen_by(desired));
        self.memory.written = Some(Moment::of(&answer));
        let Some(clash) = revised.clash(desired, holder) else { return Ok(()) };
        record.applied = None;
        Err(clash.into())
    }
}
