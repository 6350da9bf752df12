/// How far witgate has taken over another product's kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Mode {
    /// Does not read the kinds
    #[default]
    Off,
    /// Reports on them, but enforces and writes none
    Observe,
    /// Enforces them too, and leaves their CRDs and status to the other product
    Enforce,
    /// Writes their CRDs and status too
    Own,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Observe => "observe",
            Self::Enforce => "enforce",
            Self::Own => "own",
        }
    }
}
