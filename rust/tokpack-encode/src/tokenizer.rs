use crate::Result;
use crate::definition::Definition;
use crate::kernel::Kernel;
use crate::library::Library;

/// A loaded `tokenizer.json`. Saved truncation and padding are ignored.
pub struct Tokenizer {
    pub(crate) engine: Engine,
    prefix: Vec<u32>,
    suffix: Vec<u32>,
}

pub(crate) enum Engine {
    Kernel(Box<Kernel>),
    Library(Library),
}

impl Tokenizer {
    pub fn from_json(json: &str) -> Result<Self> {
        Self::load(json, Kernel::recognise)
    }

    /// Loads without the kernel, to compare the two.
    pub fn from_json_with_library(json: &str) -> Result<Self> {
        Self::load(json, |_| None)
    }

    fn load(json: &str, recognise: fn(&Definition) -> Option<Kernel>) -> Result<Self> {
        let definition = Definition::parse(json)?;
        let (prefix, suffix) = definition.frame()?;
        let engine = match recognise(&definition) {
            Some(kernel) => Engine::Kernel(Box::new(kernel)),
            None => Engine::Library(Library::load(definition.for_library(json)?)?),
        };
        Ok(Self { engine, prefix, suffix })
    }

    /// Which engine runs this tokenizer.
    pub fn engine_name(&self) -> &'static str {
        match &self.engine {
            Engine::Kernel(_) => "tokpack",
            Engine::Library(library) => library.name(),
        }
    }

    /// One more than the highest id, added tokens included.
    pub fn vocab_size(&self) -> u32 {
        let size = match &self.engine {
            Engine::Kernel(kernel) => kernel.vocab_size(),
            Engine::Library(library) => library.vocab_size(),
        };
        self.prefix.iter().chain(&self.suffix).fold(size, |size, id| size.max(id.saturating_add(1)))
    }

    /// The id of a token, spelled as in the file.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        match &self.engine {
            Engine::Kernel(kernel) => kernel.token_id(token),
            Engine::Library(library) => library.token_id(token),
        }
    }

    /// The special tokens that the tokenizer puts before a text.
    pub fn prefix(&self) -> &[u32] {
        &self.prefix
    }

    /// The special tokens that the tokenizer puts after a text.
    pub fn suffix(&self) -> &[u32] {
        &self.suffix
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.engine {
            Engine::Kernel(kernel) => Ok(kernel.decode(ids)),
            Engine::Library(library) => library.decode(ids),
        }
    }
}
