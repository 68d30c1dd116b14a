version: v2
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
  except: [SERVICE_SUFFIX]
breaking:
  use: [FILE]
