// What differs between drafts and chats, which are saved in the same way.

/** `route` is on the server, `holds` is the field with the content, and `prefix` begins the elements' ids. */
export const DRAFT = {
  route: "draft",
  holds: "text",
  prefix: "",
  open: "solotron.open", // this tab's draft: its id, or "" for a new one
  unsent: "solotron.unsent.", // then a record's format and its writer
  format: 3, // a record of format 2 has no branches; one of format 1 has no id, and the server goes by its name
  tooLong: "A draft holds {longest} characters at most. Shorten this one, or download it.",
  copied: "Another tab changed this draft, so yours is now {name}.",
  numbered: "There is a draft of that name already, so this one is {name}.",
};

export const CHAT = {
  route: "chat",
  holds: "messages",
  prefix: "chat-",
  open: "solotron.open-chat",
  unsent: "solotron.unsent-chat.",
  format: 1,
  tooLong: "A chat holds {longest} characters at most. Shorten this one, or download it.",
  copied: "Another tab changed this chat, so yours is now {name}.",
  numbered: "There is a chat of that name already, so this one is {name}.",
};
