//! An uploaded policy or template, which is untrusted.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    Answer, Call, CallError, Description, Effort, LoadError, RenderStep, ReviewStep,
    code::CompiledGuest,
    package::{self, PackagedSource, Unpacked},
    runtime::Runtime,
};

/// In memory, a package's section may take this many times its text: an empty file or kind is mostly its lengths.
const PARSED: usize = 3;

/// The name of a component's bytes: `sha256:` and 64 hexadecimal digits.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Which of the public WIT worlds a component implements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestKind {
    Policy,
    Template,
}

impl GuestKind {
    pub(crate) fn export(self) -> &'static str {
        match self {
            Self::Policy => "review",
            Self::Template => "render",
        }
    }

    pub(crate) fn of(component: &wasmtime::component::Component) -> Result<Self, LoadError> {
        let exports = |name| component.get_export_index(None, name).is_some();
        let wrong = |reason: &str| Err(LoadError::WrongWorld(reason.to_owned()));
        match (exports(Self::Policy.export()), exports(Self::Template.export())) {
            (false, false) => wrong("it exports neither `review` nor `render`"),
            (true, true) => wrong("it exports both `review` and `render`"),
            _ if !exports("describe") => wrong("it does not export `describe`"),
            (true, false) => Ok(Self::Policy),
            (false, true) => Ok(Self::Template),
        }
    }
}

impl fmt::Display for GuestKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Policy => "policy",
            Self::Template => "template",
        })
    }
}

/// A policy or template, loaded from a file.
pub struct Component {
    body: Body,
    digest: String,
    is_package: bool,
}

/// The caller runs a source on an engine.
enum Body {
    Compiled { code: CompiledGuest, description: Description, guest_size: usize },
    Source(PackagedSource),
}

impl Component {
    /// `digest` is the digest of `file`.
    pub(crate) fn load(runtime: &Arc<Runtime>, file: &[u8], digest: String, effort: Effort) -> Result<Self, LoadError> {
        let guest = match package::unpack(file, &runtime.limits)? {
            Unpacked::Source(source) => return Ok(Self { body: Body::Source(source), digest, is_package: true }),
            Unpacked::Guest(guest) => guest,
        };
        // Code is cached as the guest's, so packaging a guest does not compile it again.
        let is_package = guest.len() < file.len();
        let of_guest = if is_package { self::digest(guest) } else { digest.clone() };
        let (code, description) = CompiledGuest::load(runtime, guest, &of_guest, effort)?;
        Ok(Self { body: Body::Compiled { code, description, guest_size: guest.len() }, digest, is_package })
    }

    /// The [`digest`] of the whole file.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    pub fn kind(&self) -> GuestKind {
        match &self.body {
            Body::Compiled { code, .. } => code.kind,
            Body::Source(source) => source.world,
        }
    }

    pub fn description(&self) -> &Description {
        let (Body::Compiled { description, .. } | Body::Source(PackagedSource { description, .. })) = &self.body;
        description
    }

    /// The source, if the file is a package of one. It then runs on an engine, and not through this.
    pub fn source(&self) -> Option<&PackagedSource> {
        if let Body::Source(source) = &self.body { Some(source) } else { None }
    }

    /// Whether the file has a command for `wasmtime run`.
    pub fn is_command(&self) -> bool {
        self.is_package || matches!(&self.body, Body::Compiled { code, .. } if code.is_command())
    }

    /// The bytes of the file that witgate runs: the guest, or the source.
    pub fn guest_size(&self) -> usize {
        match &self.body {
            Body::Compiled { guest_size, .. } => *guest_size,
            Body::Source(source) => source.size(),
        }
    }

    /// The most memory that its compiled code, or its source, can take, in bytes.
    pub fn code_size(&self) -> usize {
        match &self.body {
            Body::Compiled { code, .. } => code.size(),
            Body::Source(source) => PARSED * serde_json::to_vec(source).map_or(0, |json| json.len()),
        }
    }

    /// One round of a policy, on a fresh instance.
    pub fn review(
        &self,
        call: &mut Call,
        request: &str,
        parameters: &str,
        answers: &[Answer],
    ) -> Result<ReviewStep, CallError> {
        self.code_of(GuestKind::Policy)?.step(call, (request, parameters, answers))
    }

    /// One round of a template, on a fresh instance.
    pub fn render(
        &self,
        call: &mut Call,
        subject: &str,
        parameters: &str,
        answers: &[Answer],
    ) -> Result<RenderStep, CallError> {
        self.code_of(GuestKind::Template)?.step(call, (subject, parameters, answers))
    }

    fn code_of(&self, kind: GuestKind) -> Result<&CompiledGuest, CallError> {
        let problem = match &self.body {
            Body::Compiled { code, .. } if code.kind == kind => return Ok(code),
            Body::Compiled { code, .. } => format!("the component is a {}, not a {kind}", code.kind),
            Body::Source(_) => "the component holds a source, which needs its engine".to_owned(),
        };
        Err(CallError::Failed(problem))
    }
}

impl fmt::Debug for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind(), self.digest)
    }
}
