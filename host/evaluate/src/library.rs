//! The modules that ship in the binary. Each is loaded when it is first named, and all owners then share it.

use std::sync::Arc;

use parking_lot::Mutex;
use witgate_api::model::Owner;
use witgate_sandbox::{Component, LibraryImage};
use witgate_semantics::{names::quoted, schema::suggest};

use crate::{Evaluator, LoadError, schedule::Work};

pub(crate) struct LibraryModule {
    image: &'static LibraryImage,
    loaded: Mutex<Option<Arc<Component>>>,
}

impl LibraryModule {
    pub(crate) fn new(image: &'static LibraryImage) -> Self {
        Self { image, loaded: Mutex::default() }
    }
}

impl Evaluator {
    pub fn library_names(&self) -> impl Iterator<Item = &'static str> {
        self.0.library.iter().map(|module| module.image.name)
    }

    /// Loads a module of the library in `owner`'s turn, unless it is loaded already.
    pub async fn library_module(&self, owner: &Owner, name: &str) -> Result<Arc<Component>, LoadError> {
        let Some(index) = self.library_names().position(|known| known == name) else {
            let advice = suggest(name, self.library_names());
            let advice = if advice.is_empty() { "; `witgate inspect` lists its modules" } else { &advice };
            return Err(LoadError::NotInLibrary(format!("{}{advice}", quoted(name))));
        };
        let parts = self.0.clone();
        let load = move || {
            let LibraryModule { image, loaded } = &parts.library[index];
            let mut loaded = loaded.lock();
            let component = match loaded.take() {
                Some(component) => component,
                None => Arc::new(parts.sandbox.library_module(image)?),
            };
            Ok(loaded.insert(component).clone())
        };
        self.0.scheduler.run(Work::Background, owner, load).await?
    }
}
