"""Converting documents and chats to token ids."""
