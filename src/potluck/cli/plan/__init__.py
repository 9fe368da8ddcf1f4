"""`potluck plan`: will it run, and how fast?"""
